//! qmail-inject and sendmail: completing a message from a local user.
