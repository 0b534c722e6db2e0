"""Parse CSV files and workbooks into typed columns."""
