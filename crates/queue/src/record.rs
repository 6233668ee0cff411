//! A tagged record: one line of words, with blanks, control bytes and non-ASCII as `%XX`.

use std::fmt::Display;
use std::str::FromStr;

use bstr::{BString, ByteSlice};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// Writes one record, and ends its line when dropped.
pub struct Writer<'a>(&'a mut Vec<u8>);

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut Vec<u8>, tag: &str) -> Self {
        out.extend_from_slice(tag.as_bytes());
        Self(out)
    }

    pub fn bytes(&mut self, field: &[u8]) -> &mut Self {
        self.0.push(b' ');
        percent_encode(field, ESCAPED).for_each(|piece| self.0.extend_from_slice(piece.as_bytes()));
        self
    }

    pub fn text(&mut self, field: impl Display) -> &mut Self {
        self.bytes(field.to_string().as_bytes())
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.0.push(b'\n');
    }
}

/// The fields of a record, the tag first.
pub struct Fields<'a>(bstr::Split<'a, 'static>);

impl<'a> Fields<'a> {
    pub fn new(line: &'a [u8]) -> Self {
        Self(line.split_str(" "))
    }

    /// A field that needs no escapes.
    pub fn word(&mut self) -> Option<&'a str> {
        self.0.next()?.to_str().ok()
    }

    pub fn bytes(&mut self) -> Option<BString> {
        Some(percent_decode(self.0.next()?).collect())
    }

    pub fn parse<T: FromStr>(&mut self) -> Option<T> {
        self.word()?.parse().ok()
    }
}
