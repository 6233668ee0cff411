//! The words and punctuation of an address field (RFC 5322 §3.2). Each keeps the bytes that it was
//! written with, so a name in any character set comes out as it went in.

use bstr::ByteSlice;
use nextmail_mail::Address;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Atom,
    Quoted,
    Literal,
    Comment,
    /// One of `.,@<>:;`.
    Mark(u8),
}

/// The white space that stood before a token.
#[derive(Clone, Copy, PartialEq)]
pub enum Gap {
    None,
    Space,
    Fold,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a [u8],
    pub gap: Gap,
    /// It is part of a display name, where spacing matters.
    pub in_name: bool,
}

pub type Unparsable = &'static str;

const MARKS: &[u8] = b".,@<>:;";

impl Token<'_> {
    pub const AT: Self = Self::mark(b"@");
    pub const COMMA: Self = Self::mark(b",");
    pub const DOT: Self = Self::mark(b".");

    const fn mark(text: &'static [u8; 1]) -> Self {
        Self { kind: Kind::Mark(text[0]), text, gap: Gap::None, in_name: false }
    }

    pub fn is(&self, mark: u8) -> bool {
        self.kind == Kind::Mark(mark)
    }

    pub fn is_mark(&self) -> bool {
        matches!(self.kind, Kind::Mark(_))
    }
}

pub fn split(text: &[u8]) -> Result<Vec<Token<'_>>, Unparsable> {
    // In GBK, Big5 and Shift JIS, the second byte of a character can look like `\`, `[` or `]`.
    let in_pairs = if text.is_utf8() { None } else { Scanner { text, at: 0, pairs: true }.tokens().ok() };
    in_pairs.map_or_else(|| Scanner { text, at: 0, pairs: false }.tokens(), Ok)
}

/// The envelope's form of an address: no comments, quotes, escapes or folds.
pub fn unquote(tokens: &[Token<'_>]) -> Address {
    let mut address = Vec::new();
    for token in tokens {
        let mut bytes = match token.kind {
            Kind::Comment => continue,
            Kind::Quoted => token.text[1..token.text.len() - 1].iter(),
            _ => token.text.iter(),
        };
        while let Some(byte) = bytes.next() {
            let byte = if *byte == b'\\' { bytes.next().unwrap_or(byte) } else { byte };
            address.extend(Some(byte).filter(|byte| **byte != b'\n'));
        }
    }
    Address::new(address)
}

struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    pairs: bool,
}

impl<'a> Scanner<'a> {
    fn tokens(mut self) -> Result<Vec<Token<'a>>, Unparsable> {
        let (mut tokens, mut gap) = (Vec::new(), Gap::None);
        while let Some(&first) = self.text.get(self.at) {
            let start = self.at;
            let kind = match first {
                b' ' | b'\t' | b'\r' | b'\n' => {
                    gap = if first == b'\n' || gap == Gap::Fold { Gap::Fold } else { Gap::Space };
                    self.at += 1;
                    continue;
                }
                b')' => return Err("a ) closes nothing"),
                b']' => return Err("a ] closes nothing"),
                b'"' => self.enclosed(b'"').map(|()| Kind::Quoted).ok_or("a quotation is not closed")?,
                b'[' => self.enclosed(b']').map(|()| Kind::Literal).ok_or("a [ is not closed")?,
                b'(' => self.enclosed(b')').map(|()| Kind::Comment).ok_or("a ( is not closed")?,
                _ if MARKS.contains(&first) => {
                    self.at += 1;
                    Kind::Mark(first)
                }
                _ => self.atom().map(|()| Kind::Atom)?,
            };
            tokens.push(Token { kind, text: &self.text[start..self.at], gap, in_name: false });
            gap = Gap::None;
        }
        Ok(tokens)
    }

    fn atom(&mut self) -> Result<(), Unparsable> {
        loop {
            match self.text[self.at..] {
                // An atom that took in a line end could be left at the start of a line.
                [b'\\'] | [b'\\', b'\r' | b'\n', ..] => return Err("a backslash ends a line"),
                [byte, ..] if !MARKS.contains(&byte) && !b" \t\r\n\"([".contains(&byte) => self.step(),
                _ => return Ok(()),
            }
        }
    }

    fn enclosed(&mut self, closer: u8) -> Option<()> {
        self.at += 1;
        let mut depth = 1;
        while depth > 0 {
            match *self.text.get(self.at)? {
                byte if byte == closer => depth -= 1,
                b'(' if closer == b')' => depth += 1,
                _ => {}
            }
            self.step();
        }
        Some(())
    }

    /// Passes one character, or one escape.
    fn step(&mut self) {
        self.at += match self.text[self.at..] {
            [b'\\', _, ..] => 2,
            [0x81..=0xfe, b'['..=b']' | 0x80..=0xff, ..] if self.pairs => 2,
            _ => 1,
        };
    }
}
