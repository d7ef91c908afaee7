"""One incremental pass from records to timelines, summaries and findings, live or from a file."""
