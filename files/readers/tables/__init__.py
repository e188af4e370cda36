"""Tables whose cells are all text, and whose header must be found: CSV, TSV and spreadsheets."""
