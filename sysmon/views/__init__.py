"""Presentation of records and summaries: text, tables, dashboards, reports and exports."""
