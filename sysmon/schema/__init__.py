"""The data formats that the other packages share: events, records and the field catalog."""
