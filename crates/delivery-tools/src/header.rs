//! The fields of a message's header, one at a time.

use std::io::{self, BufRead, Read};

use bstr::ByteSlice;
use nextmail_mail::header::{is_continued, is_field_name};

/// The rest of a longer field is passed over.
const LONGEST_FIELD: usize = 256 << 10;

/// Calls `visit` with each field's name, its value and the whole of it. Returns the line that ended
/// the header: a blank one, or one that is no field.
pub fn read(input: &mut impl BufRead, mut visit: impl FnMut(&[u8], &[u8], &[u8])) -> io::Result<Vec<u8>> {
    loop {
        let mut field = Vec::new();
        if !add_line(input, &mut field)? {
            return Ok(field);
        }
        let name = field.split_once_str(":").map(|(name, _)| name.trim_ascii_end());
        let is_field = name.is_some_and(is_field_name);
        if !is_field && !field.starts_with(b"From ") {
            return Ok(field);
        }
        while is_continued(input)? {
            add_line(input, &mut field)?;
        }
        if let Some((name, value)) = field.split_once_str(":").filter(|_| is_field) {
            visit(name.trim_ascii_end(), value.trim_ascii_start(), &field);
        }
    }
}

/// Returns whether there was a line.
fn add_line(input: &mut impl BufRead, field: &mut Vec<u8>) -> io::Result<bool> {
    let room = LONGEST_FIELD.saturating_sub(field.len());
    let amount = input.take(room as u64).read_until(b'\n', field)?;
    if amount == 0 || !field.ends_with(b"\n") {
        input.skip_until(b'\n')?;
    }
    if amount > 0 && !field.ends_with(b"\n") {
        field.push(b'\n');
    }
    Ok(amount > 0)
}
