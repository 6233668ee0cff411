//! The command line of `qmail-inject`.

use std::os::unix::ffi::OsStringExt;

use lexopt::Arg::{Short, Value};
use nextmail_oneshot::Failure;

use crate::caller::Caller;
use crate::injection::{Request, inject};

const USAGE: &str = "usage: qmail-inject [-nNaAhH] [-f sender] [recipient...]";

pub fn run() -> Result<u8, Failure> {
    let request = read_options().map_err(|error| Failure::permanent(format!("{error}; {USAGE}")))?;
    inject(request, &Caller::from_environment(), b"")
}

fn read_options() -> Result<Request, lexopt::Error> {
    let (mut options, mut request, mut source) = (nextmail_oneshot::options(), Request::default(), 'A');
    while let Some(option) = options.next()? {
        match option {
            Short(letter @ ('a' | 'A' | 'h' | 'H')) => source = letter,
            Short(letter @ ('n' | 'N')) => request.only_prints = letter == 'n',
            Short('f') => request.sender = Some(options.value()?.into_vec().into()),
            Value(first) => {
                let operands = std::iter::once(first).chain(options.raw_args()?);
                request.recipients = operands.map(|operand| operand.into_vec().into()).collect();
            }
            other => return Err(other.unexpected()),
        }
    }
    if source == 'h' {
        request.recipients.clear();
    }
    request.adds_header_recipients = source == 'H' || source != 'a' && request.recipients.is_empty();
    Ok(request)
}
