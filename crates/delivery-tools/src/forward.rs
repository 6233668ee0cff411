//! `forward`.

use std::ffi::OsString;
use std::io::{self, Read, Write};

use nextmail_ipc::submit::Receipt;
use nextmail_mail::{Address, Envelope, Origin};
use nextmail_oneshot::{Enqueue, Failure};

pub fn run() -> Result<u8, Failure> {
    match &crate::arguments()[..] {
        [] => Err(Failure::permanent("usage: forward address...")),
        addresses => send("forward", "NEWSENDER", addresses).map(|()| 0),
    }
}

/// Queues the message after its Delivered-To line, and tells the log its id.
pub(crate) fn send(program: &str, sender_variable: &str, addresses: &[OsString]) -> Result<(), Failure> {
    let (sender, delivered_to) = (crate::variable(sender_variable)?, crate::variable("DTLINE")?);
    let recipients = addresses.iter().map(|address| Address::new(address.as_encoded_bytes()));
    let envelope = Envelope::new(Address::new(sender), recipients);
    let queued = queue(Origin::Forward, &envelope, &mut delivered_to.chain(crate::message()?))?;
    let _ = writeln!(io::stderr(), "{program}: qp {}", queued.id);
    Ok(())
}

pub(crate) fn queue(origin: Origin, envelope: &Envelope, message: &mut (impl Read + ?Sized)) -> Receipt {
    let mut entry = Enqueue::open(&nextmail_oneshot::root(), origin, &[]);
    io::copy(message, &mut entry)?;
    entry.commit(envelope)
}
