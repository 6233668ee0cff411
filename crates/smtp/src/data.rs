//! Message content between the wire (CRLF, stuffed dots) and the disk (LF).

use memchr::{memchr, memchr2};

/// From the wire. Only CRLF, dot, CRLF ends a message, however the bytes are cut.
pub struct Decoder {
    allows_bare_lf: bool,
    place: Place,
    held_cr: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    AfterCrLf,
    /// A dot here never ends the message. Some clients stuff it and some do not.
    AfterBareLf,
    InLine,
}

#[derive(Debug, PartialEq)]
pub enum Decoded {
    NeedInput,
    End,
    BareLf,
}

impl Decoder {
    pub fn new(allows_bare_lf: bool) -> Self {
        Self { allows_bare_lf, place: Place::AfterCrLf, held_cr: false }
    }

    /// For DATA. Returns how much it used: all but two bytes, unless it stops early.
    pub fn dotted(&mut self, input: &[u8], out: &mut Vec<u8>) -> (usize, Decoded) {
        let mut rest = input;
        let state = loop {
            match (self.place, rest) {
                (_, []) | (Place::AfterCrLf, b"." | b".\r") | (Place::AfterBareLf, b".") => {
                    break Decoded::NeedInput;
                }
                (Place::AfterCrLf, [b'.', b'\r', b'\n', after @ ..]) => {
                    rest = after;
                    break Decoded::End;
                }
                (Place::AfterCrLf, [b'.', b'\n', ..]) => {}
                (Place::AfterCrLf, [b'.', ..]) | (Place::AfterBareLf, [b'.', b'.', ..]) => rest = &rest[1..],
                _ => {}
            }
            let Some(after) = self.line(rest, out) else { break Decoded::BareLf };
            rest = after;
        };
        (input.len() - rest.len(), state)
    }

    /// For BDAT, which has no dots to remove. It uses all of `input`.
    pub fn chunk(&mut self, mut input: &[u8], out: &mut Vec<u8>) -> Decoded {
        while !input.is_empty() {
            let Some(after) = self.line(input, out) else { return Decoded::BareLf };
            input = after;
        }
        Decoded::NeedInput
    }

    /// After the last chunk.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        out.extend(std::mem::take(&mut self.held_cr).then_some(b'\r'));
    }

    /// Takes up to one line end, and returns the rest; `None` at a bare LF that is not allowed.
    fn line<'a>(&mut self, input: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
        let end = memchr(b'\n', input);
        let text = &input[..end.unwrap_or(input.len())];
        if !text.is_empty() {
            self.finish(out);
            self.held_cr = text.ends_with(b"\r");
            out.extend_from_slice(&text[..text.len() - usize::from(self.held_cr)]);
        }
        let Some(end) = end else {
            self.place = Place::InLine;
            return Some(&[]);
        };
        self.place = if std::mem::take(&mut self.held_cr) { Place::AfterCrLf } else { Place::AfterBareLf };
        out.push(b'\n');
        (self.place == Place::AfterCrLf || self.allows_bare_lf).then(|| &input[end + 1..])
    }
}

/// To the wire. No stored bytes can come out as a bare CR or LF, or as the end of the message.
pub struct Encoder {
    at_line_start: bool,
    held_cr: bool,
}

impl Default for Encoder {
    fn default() -> Self {
        Self { at_line_start: true, held_cr: false }
    }
}

impl Encoder {
    pub fn write(&mut self, mut input: &[u8], out: &mut Vec<u8>) {
        while let Some(&first) = input.first() {
            // RFC 5321 §2.3.8 forbids a bare CR, and some servers would take it for a line end.
            if std::mem::take(&mut self.held_cr) && first != b'\n' {
                out.push(b' ');
            }
            if std::mem::take(&mut self.at_line_start) && first == b'.' {
                out.push(b'.');
            }
            let Some(end) = memchr2(b'\n', b'\r', input) else { return out.extend_from_slice(input) };
            out.extend_from_slice(&input[..end]);
            if input[end] == b'\n' {
                out.extend_from_slice(b"\r\n");
                self.at_line_start = true;
            } else {
                self.held_cr = true;
            }
            input = &input[end + 1..];
        }
    }

    /// Ends the last line if it is open, and the message.
    pub fn finish(self, out: &mut Vec<u8>) {
        out.extend_from_slice(if self.at_line_start { b".\r\n" } else { b"\r\n.\r\n" });
    }
}

#[cfg(test)]
mod tests {
    use bstr::ByteSlice;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The content, how it stopped, and the bytes that were left.
    fn decode(wire: &[u8], piece: usize, allows_bare_lf: bool) -> (Vec<u8>, Decoded, Vec<u8>) {
        let (mut decoder, mut out, mut start) = (Decoder::new(allows_bare_lf), Vec::new(), 0);
        for end in (piece..wire.len()).step_by(piece).chain([wire.len()]) {
            let (used, state) = decoder.dotted(&wire[start..end], &mut out);
            start += used;
            if state != Decoded::NeedInput {
                return (out, state, wire[start..].to_vec());
            }
        }
        (out, Decoded::NeedInput, wire[start..].to_vec())
    }

    #[test]
    fn only_crlf_dot_crlf_ends_a_message() {
        for fake in
            ["\n.\n", "\r\n.\n", "\n.\r\n", "\r.\r", "\r.\r\n", "\r\n.\r", "\r\n.\r\r\n", "\r\n\0.\r\n"]
        {
            let wire = format!("a{fake}RSET\r\n.\r\nQUIT\r\n");
            for piece in 1..wire.len() {
                let (content, state, rest) = decode(wire.as_bytes(), piece, true);
                assert!(content.ends_with(b"RSET\n"), "{fake:?}");
                assert_eq!((state, rest.as_bstr()), (Decoded::End, "QUIT\r\n".into()));
                let has_bare_lf = fake.replace("\r\n", "").contains('\n');
                assert_eq!(decode(wire.as_bytes(), piece, false).1 == Decoded::BareLf, has_bare_lf);
            }
        }
    }

    #[test]
    fn a_dot_after_a_bare_lf_is_unstuffed_only_if_it_was_stuffed() {
        let wire = b"a\n..stuffed\n.unstuffed\n..\n.\nz\r\n.\r\n";
        for piece in 1..wire.len() {
            assert_eq!(decode(wire, piece, true).0.as_bstr(), "a\n.stuffed\n.unstuffed\n.\n.\nz\n");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn stored_bytes_cross_the_wire_whole_and_cannot_end_it(stored in "[.a\r\n]{0,24}", piece in 1..8usize) {
            let (mut encoder, mut wire) = (Encoder::default(), Vec::new());
            stored.as_bytes().chunks(piece).for_each(|bytes| encoder.write(bytes, &mut wire));
            encoder.finish(&mut wire);

            let open_line = if stored.is_empty() || stored.ends_with('\n') { "" } else { "\n" };
            let expected = (stored + open_line).replace("\r\n", "\n").replace('\r', " ");
            prop_assert_eq!(decode(&wire, piece, false), (expected.into_bytes(), Decoded::End, Vec::new()));
        }
    }
}
