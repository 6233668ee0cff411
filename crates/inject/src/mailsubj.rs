//! `mailsubj`: a header made from the command line, in front of a body.

use std::os::unix::ffi::OsStrExt;

use nextmail_oneshot::Failure;

use crate::caller::{Caller, one_line};
use crate::injection::{Request, inject};

pub fn run() -> Result<u8, Failure> {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| one_line(word.as_bytes())).collect();
    let [subject, first, others @ ..] = &words[..] else {
        return Err(Failure::permanent("usage: mailsubj subject recipient..."));
    };
    let mut header = [b"Subject: ", &subject[..], b"\nTo: ", first].concat();
    for recipient in others {
        // A space parts addresses, but would make one the start of the next one's name.
        let has_name = recipient.contains(&b'<') && !recipient.starts_with(b"<");
        header.extend((has_name && !header.ends_with(b",")).then_some(b','));
        header.push(b' ');
        header.extend(recipient);
    }
    header.extend(b"\n\n");
    inject(
        Request { adds_header_recipients: true, ..Request::default() },
        &Caller::from_environment(),
        &header,
    )
}
