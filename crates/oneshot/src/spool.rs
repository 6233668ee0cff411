//! A message that is kept until it is whole. A slow sender then holds nothing of the daemon's, and a
//! daemon that stops meanwhile costs it nothing.

use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::Path;

use nextmail_control::layout;
use nextmail_ipc::Link;
use nextmail_ipc::submit::{self, Receipt};
use nextmail_mail::{Envelope, Origin};
use tempfile::SpooledTempFile;

/// More goes to a nameless file in the temporary directory.
const IN_MEMORY_BYTES: usize = 256 << 10;

pub struct Spool(SpooledTempFile);

impl Default for Spool {
    fn default() -> Self {
        Self(SpooledTempFile::new(IN_MEMORY_BYTES))
    }
}

impl Spool {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes)
    }

    /// Shows `take` all of it, a piece at a time.
    pub fn replay(&mut self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.0.rewind()?;
        let mut content = BufReader::with_capacity(64 << 10, &mut self.0);
        while let bytes @ [_, ..] = content.fill_buf()? {
            take(bytes)?;
            let length = bytes.len();
            content.consume(length);
        }
        Ok(())
    }

    /// `None` if `queue-submit` is not running, or stops before it answers.
    pub fn offer_to_daemon(&mut self, root: &Path, origin: &Origin, envelope: &Envelope) -> Option<Receipt> {
        let mut link = Link::connect(root.join(layout::SUBMIT_SOCKET), submit::TIMEOUT).ok()?;
        match self.0.rewind().and_then(|()| submit::send(&mut link, origin, envelope, &mut self.0)) {
            Err(error) if Link::is_closed(&error) => None,
            answer => Some(answer.unwrap_or_else(|error| Err(error.into()))),
        }
    }
}
