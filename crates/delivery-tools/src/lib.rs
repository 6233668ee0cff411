//! qmail-local, and the helpers that .qmail files call.
