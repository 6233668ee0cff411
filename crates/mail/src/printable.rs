//! Showing what a stranger wrote, so that it can neither end a line nor steer a terminal.

use bstr::ByteSlice;

/// Control characters become spaces, and what is not UTF-8 becomes U+FFFD.
pub fn printable(bytes: &[u8]) -> String {
    bytes.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Each byte that is not printable ASCII becomes `stand_in`.
pub fn printable_ascii(bytes: &[u8], stand_in: char) -> String {
    bytes.iter().map(|&byte| if matches!(byte, b' '..=b'~') { char::from(byte) } else { stand_in }).collect()
}
