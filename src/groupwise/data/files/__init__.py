"""Reads data files (JSON, CSV, TSV, text, Excel, Parquet, Arrow) into rows."""
