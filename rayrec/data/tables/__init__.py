"""Delta Lake and Iceberg tables. Their libraries say which files and rows count, and the Parquet reader reads them."""
