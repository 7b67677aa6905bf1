"""Arrays and tables, in memory or lazy, as aligned blocks of rows."""
