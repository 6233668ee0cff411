//! qmail's tools for tables, the queue and the log.
