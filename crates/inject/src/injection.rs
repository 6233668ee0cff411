//! One message, from a local program to the queue.

use std::io::{self, BufRead, Read, Write};

use bstr::{BString, ByteSlice};
use nextmail_mail::{Address, Envelope, Notify, Origin, Recipient, Return};
use nextmail_oneshot::{Enqueue, Failure};
use nextmail_system::clock;

use crate::InjectSettings;
use crate::caller::Caller;
use crate::completion::Completion;
use crate::draft::Draft;
use crate::fields::{self, unreadable};
use crate::unix_lines::UnixLines;

/// What the command line asks for. Addresses are unquoted, and not yet completed.
#[derive(Default)]
pub struct Request {
    pub sender: Option<BString>,
    pub recipients: Vec<BString>,
    pub adds_header_recipients: bool,
    pub only_prints: bool,
    pub notify: Option<Notify>,
    pub returned: Option<Return>,
    pub envelope_id: Option<BString>,
}

/// The message is `lead`, and then the standard input.
pub fn inject(request: Request, caller: &Caller, lead: &[u8]) -> Result<u8, Failure> {
    nextmail_system::process::allow_more_memory()?;
    let root = nextmail_oneshot::root();
    let settings = nextmail_oneshot::load::<InjectSettings>(&root)?.overridden_by_variables()?;
    let completion = Completion::new(&settings)?;
    let complete = |address: &BString| completion.complete_unquoted(address);
    let sender = request.sender.as_ref().map(complete).transpose()?;
    let mut recipients = request.recipients.iter().map(complete).collect::<Result<Vec<_>, _>>()?;

    let mut input = UnixLines::new(lead.chain(io::stdin().lock()));
    let mut draft = Draft::new(caller, &completion, clock::now());
    let body_start = fields::read(&mut input, |field| draft.add(field))?;
    let sender = sender.map_or_else(|| draft.sender(), Ok)?;
    if request.adds_header_recipients {
        recipients.extend(draft.take_recipients());
    }
    recipients.retain(|address| !address.is_null());

    let mut start = Vec::new();
    if request.only_prints {
        start.extend([b"Return-Path: <", &sender.quoted()[..], b">\n"].concat());
    }
    draft.write(settings.id_host.as_bstr(), &mut start)?;
    start.extend(body_start);
    if request.only_prints {
        copy(start.chain(input), &mut io::stdout().lock())?;
        return Ok(0);
    }

    let envelope = envelope(request, sender, recipients)?;
    let mut queue = Enqueue::open(&root, Origin::Local, &[]);
    copy(start.chain(input), &mut queue)?;
    queue.commit(&envelope)?;
    Ok(0)
}

fn envelope(request: Request, sender: Address, recipients: Vec<Address>) -> Result<Envelope, Failure> {
    if recipients.is_empty() {
        let header = if request.adds_header_recipients { " or in the header" } else { "" };
        return Err(Failure::permanent(format!("there are no recipients on the command line{header}")));
    }
    let recipient = |address| Recipient { address, notify: request.notify, original: None };
    Ok(Envelope {
        sender,
        recipients: recipients.into_iter().map(recipient).collect(),
        returned: request.returned,
        envelope_id: request.envelope_id,
        smtputf8: false,
    })
}

fn copy(mut message: impl BufRead, output: &mut impl Write) -> Result<(), Failure> {
    let unwritable = |error| Failure::temporary(format!("cannot write the message: {error}"));
    while let piece @ [_, ..] = message.fill_buf().map_err(unreadable)? {
        output.write_all(piece).map_err(unwritable)?;
        let length = piece.len();
        message.consume(length);
    }
    output.flush().map_err(unwritable)
}
