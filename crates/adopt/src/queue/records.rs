//! The formats of qmail's queue files.

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};
use nextmail_mail::Address;

/// Records of a letter, a value and a NUL. Each letter must be among `letters`.
pub fn parse<'a>(file: &'a [u8], letters: &str) -> Result<Vec<(u8, &'a [u8])>> {
    let record = |record: &'a [u8]| match record {
        [letter, value @ .., 0] if letters.as_bytes().contains(letter) => Ok((*letter, value)),
        [.., 0] => bail!("it has a record of an unknown kind"),
        _ => bail!("its last record is cut short"),
    };
    file.split_inclusive(|&byte| byte == 0).map(record).collect()
}

pub fn record(letter: u8, address: &Address) -> Vec<u8> {
    [&[letter], address.as_bytes(), b"\0"].concat()
}

/// The recipients of an owed bounce, each with its reason.
pub fn parse_bounce(file: &[u8]) -> Result<Vec<(Address, BString)>> {
    let paragraphs = file.split_str("\n\n").map(|text| text.trim_with(|c| c == '\n'));
    let failure = |paragraph: &[u8]| {
        let (first, reason) = paragraph.split_once_str("\n").unwrap_or((paragraph, b""));
        let address = first.strip_prefix(b"<").and_then(|rest| rest.strip_suffix(b">:"));
        let address = address.context("it has a paragraph that names no recipient")?;
        Ok((Address::new(address), [reason, b"\n"].concat().into()))
    };
    paragraphs.filter(|paragraph| !paragraph.is_empty()).map(failure).collect()
}

pub fn bounce_paragraph(address: &Address, reason: &[u8]) -> Vec<u8> {
    let mut paragraph = [b"<", &address.as_bytes().replace("\n", "_")[..], b">:\n"].concat();
    // A blank line would end the paragraph.
    for line in reason.lines().filter(|line| !line.is_empty()).chain([&b""[..]]) {
        paragraph.extend([line, b"\n"].concat());
    }
    paragraph
}
