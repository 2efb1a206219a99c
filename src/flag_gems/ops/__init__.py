"""The operators: aten's semantics and errors, the log line, and the choice of kernel."""
