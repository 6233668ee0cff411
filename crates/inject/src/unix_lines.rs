//! Reading text with any mix of LF and CRLF line ends.

use std::io::{self, BufRead, Read};

use bstr::ByteSlice;

/// Every line that it gives ends in LF, the last one too. A CR inside a line stays.
pub struct UnixLines<R> {
    source: R,
    converted: Vec<u8>,
    consumed: usize,
    last_byte: u8,
    ended: bool,
}

impl<R: BufRead> UnixLines<R> {
    pub fn new(source: R) -> Self {
        Self { source, converted: Vec::new(), consumed: 0, last_byte: b'\n', ended: false }
    }

    fn convert_more(&mut self) -> io::Result<()> {
        let piece = self.source.fill_buf()?;
        self.converted.clear();
        self.consumed = 0;
        let Some(&last_byte) = piece.last() else {
            // A terminal would wait again if it were read after its end.
            self.ended = true;
            self.converted.extend((self.last_byte != b'\n').then_some(b'\n'));
            return Ok(());
        };
        // A CR that ends a piece is held back until the next byte shows what it is.
        self.converted.extend((self.last_byte == b'\r' && piece[0] != b'\n').then_some(b'\r'));
        piece.strip_suffix(b"\r").unwrap_or(piece).replace_into("\r\n", "\n", &mut self.converted);
        self.last_byte = last_byte;
        let length = piece.len();
        self.source.consume(length);
        Ok(())
    }
}

impl<R: BufRead> BufRead for UnixLines<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.converted.len() && !self.ended {
            self.convert_more()?;
        }
        Ok(&self.converted[self.consumed..])
    }

    fn consume(&mut self, amount: usize) {
        self.consumed += amount;
    }
}

impl<R: BufRead> Read for UnixLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let amount = self.fill_buf()?.read(buffer)?;
        self.consume(amount);
        Ok(amount)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_the_same_however_the_bytes_are_cut() {
        for (given, wanted) in [("", ""), ("a\r\n\r\nb\rc\n\r\r\nd", "a\n\nb\rc\n\r\nd\n"), ("a\r", "a\n")] {
            for size in 1..=given.len() + 1 {
                let lines = UnixLines::new(io::BufReader::with_capacity(size, given.as_bytes()));
                assert_eq!(io::read_to_string(lines).unwrap(), wanted);
            }
        }
    }
}
