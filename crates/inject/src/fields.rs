//! Taking the header off the front of a message, one field at a time.

use std::io::{self, BufRead, Read};

use bstr::ByteSlice;
use nextmail_mail::header::{is_continued, is_field_name};
use nextmail_oneshot::Failure;

/// Room for more than 100,000 recipients.
const LONGEST_HEADER: usize = 4 << 20;

/// A line with no colon this early is no field, so a body of one huge line is never held whole.
const LONGEST_NAME: u64 = 1000;

/// With its continuation lines and its last LF.
pub struct Field {
    pub text: Vec<u8>,
    colon: usize,
}

impl Field {
    pub fn name(&self) -> &[u8] {
        self.text[..self.colon].trim_ascii_end()
    }

    pub fn value(&self) -> &[u8] {
        &self.text[self.colon + 1..self.text.len() - 1]
    }
}

/// Gives `take` each field, and returns what was read beyond them, led by the blank line.
/// Every line of `input` must end in LF.
pub fn read(
    input: &mut impl BufRead,
    mut take: impl FnMut(Field) -> Result<(), Failure>,
) -> Result<Vec<u8>, Failure> {
    let mut room = LONGEST_HEADER;
    loop {
        let mut text = Vec::new();
        input.take(LONGEST_NAME).read_until(b'\n', &mut text).map_err(unreadable)?;
        if text.starts_with(b"From ") {
            text.splice(..0, *b"MBOX-Line: ");
        }
        let Some(colon) = end_of_name(&text) else {
            if !matches!(text[..], [] | [b'\n']) {
                text.insert(0, b'\n');
            }
            return Ok(text);
        };
        while text.len() <= room && (!text.ends_with(b"\n") || is_continued(input).map_err(unreadable)?) {
            input.take((room - text.len()) as u64 + 1).read_until(b'\n', &mut text).map_err(unreadable)?;
        }
        room = room.checked_sub(text.len()).ok_or_else(|| {
            Failure::permanent(format!("the header is over the limit of {LONGEST_HEADER} bytes (#5.3.4)"))
        })?;
        take(Field { text, colon })?;
    }
}

pub fn unreadable(error: io::Error) -> Failure {
    Failure::temporary(format!("cannot read the message: {error}"))
}

fn end_of_name(line: &[u8]) -> Option<usize> {
    let colon = line.find_byte(b':')?;
    let name = line[..colon].trim_end_with(|c| c == ' ' || c == '\t');
    is_field_name(name).then_some(colon)
}
