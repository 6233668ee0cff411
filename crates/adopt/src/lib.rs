//! Taking over a qmail site, and giving it back.
