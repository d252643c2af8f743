"""One list of cases, run against a plain engine and against Stower over two, and compared."""
