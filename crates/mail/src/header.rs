//! Looking at the header of a message as it streams past, in fixed memory.

use std::io::{self, BufRead};

/// RFC 5322 §2.2, for what stands before a line's first colon.
pub fn is_field_name(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(u8::is_ascii_graphic)
}

/// Whether the next line belongs to the field before it.
pub fn is_continued(input: &mut impl BufRead) -> io::Result<bool> {
    Ok(matches!(input.fill_buf()?, [b' ' | b'\t', ..]))
}

/// Shows a caller the start of each header line. Line ends are LF.
pub struct HeaderScan {
    line: Vec<u8>,
    kept: usize,
    ended: bool,
}

impl HeaderScan {
    /// `kept` is how many bytes of each line the caller needs.
    pub fn new(kept: usize) -> Self {
        Self { line: Vec::new(), kept: kept.max(2), ended: false }
    }

    /// Calls `visit` for each header line that `bytes` completes, without its line end.
    pub fn feed(&mut self, mut bytes: &[u8], mut visit: impl FnMut(&[u8])) {
        while !self.ended && !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let wanted = end.unwrap_or(bytes.len()).min(self.kept - self.line.len());
            self.line.extend_from_slice(&bytes[..wanted]);
            let Some(end) = end else { return };
            self.ended = matches!(self.line[..], [] | [b'\r']);
            if !self.ended {
                visit(&self.line);
            }
            self.line.clear();
            bytes = &bytes[end + 1..];
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }
}

/// Counts the hosts and mailboxes that a message has passed through (RFC 5321 §6.3).
pub struct HopCount {
    scan: HeaderScan,
    hops: usize,
}

impl Default for HopCount {
    fn default() -> Self {
        Self { scan: HeaderScan::new(b"delivered".len()), hops: 0 }
    }
}

impl HopCount {
    /// An arriving message with this many hops is in a loop.
    pub const LIMIT: usize = 100;

    pub fn feed(&mut self, bytes: &[u8]) {
        let starts =
            |line: &[u8], word: &[u8]| line.get(..word.len()).is_some_and(|s| s.eq_ignore_ascii_case(word));
        self.scan.feed(bytes, |line| {
            self.hops += usize::from(starts(line, b"received") || starts(line, b"delivered"))
        });
    }

    pub fn hops(&self) -> usize {
        self.hops
    }

    pub fn has_ended(&self) -> bool {
        self.scan.has_ended()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hops_are_counted_in_the_header_only_however_the_bytes_are_cut() {
        let message = b"Received: a\n received: folded\nX: y\nDELIVERED-To: b\n\nReceived: body\n";
        for size in 1..message.len() {
            let mut count = HopCount::default();
            message.chunks(size).for_each(|piece| count.feed(piece));
            assert_eq!(count.hops(), 2);
        }
    }
}
