//! `qmail-local`.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::time::Duration;

use bstr::BString;
use lexopt::Arg::{Short, Value};
use nextmail_control::{Control, Settings, delivery_limits};
use nextmail_directory::QuotaPolicy;
use nextmail_dotqmail::program::{Finished, Program};
use nextmail_dotqmail::{Deliveries, Services, preview};
use nextmail_ipc::mailbox::{Mailbox, Target};
use nextmail_ipc::submit::Receipt;
use nextmail_mail::{Address, Envelope, Origin, Verdict};
use nextmail_oneshot::Failure;

const USAGE: &str = "usage: qmail-local [-nN] user home local dash ext domain sender defaultdelivery";

struct Policy {
    quota: QuotaPolicy,
    time_limit: Duration,
}

impl Settings for Policy {
    fn read(control: &mut Control) -> Self {
        Self { quota: QuotaPolicy::read(control), time_limit: delivery_limits::local_time(control) }
    }
}

pub fn run() -> Result<u8, Failure> {
    let (is_preview, [user, home, local, dash, extension, host, sender, default_delivery]) = parse()?;
    if !home.starts_with(b"/") {
        return Err(Failure::permanent(format_args!("the home {home:?} is not an absolute path")));
    }
    crate::make_files_private();
    let Policy { quota, time_limit } = nextmail_oneshot::load(&nextmail_oneshot::root())?;
    let target = Target { user, home, local, dash, extension, host };
    let mailbox = Mailbox::Qmail { target, default_delivery, obeys_maildirsize: quota.obeys_maildirsize };
    let outcome = if is_preview {
        let mut listing = Vec::new();
        let outcome = preview(&mailbox, &mut listing).unwrap_or_else(|outcome| outcome);
        io::stdout().write_all(&listing)?;
        outcome
    } else {
        let mut deliveries = Deliveries::new(Caller, time_limit);
        deliveries.add(&mailbox, &Envelope::new(Address::new(sender), []), &mut crate::message()?);
        deliveries.finish().remove(0)
    };
    // What was delivered stays delivered, whether or not anyone hears of it.
    let _ = match outcome.verdict {
        Verdict::Success => io::stdout().write_all(&outcome.text),
        _ => io::stderr().write_all(&outcome.text),
    };
    Ok(match outcome.verdict {
        Verdict::Success => 0,
        Verdict::Failure => 100,
        Verdict::Deferral => 111,
    })
}

fn parse() -> Result<(bool, [BString; 8]), Failure> {
    let (mut parser, mut is_preview) = (nextmail_oneshot::options(), false);
    loop {
        match parser.next()? {
            Some(Short(letter @ ('n' | 'N'))) => is_preview = letter == 'n',
            Some(Value(first)) => {
                let operands = std::iter::once(first).chain(parser.raw_args()?);
                let operands: Vec<_> = operands.map(|operand| operand.into_encoded_bytes().into()).collect();
                return Ok((is_preview, operands.try_into().map_err(|_| Failure::permanent(USAGE))?));
            }
            _ => return Err(Failure::permanent(USAGE)),
        }
    }
}

/// Programs run as our caller, on its own descriptors.
struct Caller;

impl Services for Caller {
    fn run(&mut self, program: &Program, message: &File) -> io::Result<Finished> {
        program.run_attached(message.try_clone()?)
    }

    fn queue(&mut self, envelope: &Envelope, message: &mut dyn BufRead) -> Receipt {
        crate::forward::queue(Origin::Forward, envelope, message)
    }

    fn program_input(&mut self, _: &mut dyn BufRead) -> io::Result<File> {
        crate::message_file()
    }
}
