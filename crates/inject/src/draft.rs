//! A header on its way in: what it says about the envelope, what stays of it, and what it lacks.

use std::io::Write;

use bstr::{BStr, BString, ByteSlice};
use jiff::Timestamp;
use nextmail_mail::{Address, date};
use nextmail_oneshot::Failure;
use nextmail_system::log;

use crate::caller::{Caller, Wish, one_line};
use crate::completion::Completion;
use crate::fields::Field;
use crate::{address_list, settings};

/// How much of a field an error shows.
const SHOWN_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Date,
    MessageId,
    From,
    /// Where replies and reports go.
    Contact,
    ShownRecipients,
    BlindRecipients,
    ApparentRecipients,
    ReturnPath,
    FollowupTo,
    ContentLength,
}

/// The plain fields, or the `Resent-` ones.
#[derive(Default)]
struct Block {
    present: Vec<Role>,
    recipients: Vec<Address>,
    shown: Vec<Address>,
    /// Why some recipients could not be read.
    faults: Vec<String>,
}

pub struct Draft<'a> {
    caller: &'a Caller,
    completion: &'a Completion<'a>,
    now: u64,
    kept: Vec<u8>,
    original: Block,
    resent: Block,
    return_path: Option<Address>,
}

/// The role of a field, and whether it is a `Resent-` one.
fn classify(name: &[u8]) -> Option<(Role, bool)> {
    let name = name.to_ascii_lowercase();
    let stem = name.strip_prefix(b"resent-");
    let role = match (stem.unwrap_or(&name), stem.is_some()) {
        (b"date", _) => Role::Date,
        (b"message-id", _) => Role::MessageId,
        (b"from", _) => Role::From,
        (b"sender" | b"reply-to", _) | (b"errors-to" | b"return-receipt-to", false) => Role::Contact,
        (b"to" | b"cc", _) => Role::ShownRecipients,
        (b"bcc", _) => Role::BlindRecipients,
        (b"apparently-to", false) => Role::ApparentRecipients,
        (b"return-path", false) => Role::ReturnPath,
        (b"mail-followup-to", false) => Role::FollowupTo,
        (b"content-length", false) => Role::ContentLength,
        _ => return None,
    };
    Some((role, stem.is_some()))
}

impl<'a> Draft<'a> {
    pub fn new(caller: &'a Caller, completion: &'a Completion<'a>, now: u64) -> Self {
        let (original, resent) = Default::default();
        Self { caller, completion, now, kept: Vec::new(), original, resent, return_path: None }
    }

    pub fn add(&mut self, field: Field) -> Result<(), Failure> {
        let Some((role, is_resent)) = classify(field.name()) else {
            self.kept.extend(field.text);
            return Ok(());
        };
        let is_discarded = match role {
            Role::From => self.caller.wishes(Wish::DiscardFrom),
            Role::MessageId => self.caller.wishes(Wish::DiscardMessageId),
            Role::ReturnPath => self.caller.wishes(Wish::DiscardReturnPath),
            _ => role == Role::ContentLength,
        };
        if is_discarded && !is_resent {
            return Ok(());
        }
        let block = if is_resent { &mut self.resent } else { &mut self.original };
        if !block.present.contains(&role) {
            block.present.push(role);
        }
        if matches!(role, Role::Date | Role::MessageId | Role::FollowupTo) {
            self.kept.extend(field.text);
            return Ok(());
        }

        let list = address_list::rewrite(field.name(), field.value(), self.completion);
        let fault = list.field.as_ref().err().map(|cause| {
            let shown = field.text[..field.text.len().min(SHOWN_BYTES)].trim_ascii_end().as_bstr();
            format!("cannot parse {shown:?}: {cause}")
        });
        if matches!(role, Role::From | Role::Contact | Role::ReturnPath) {
            fault.map_or(Ok(()), |fault| Err(Failure::permanent(fault)))?;
            if role == Role::ReturnPath && self.return_path.is_none() {
                self.return_path = list.addresses.into_iter().next();
            }
        } else {
            block.faults.extend(fault);
            if role == Role::ShownRecipients {
                block.shown.extend(list.addresses.iter().filter(|address| !address.is_null()).cloned());
            }
            block.recipients.extend(list.addresses);
        }
        if !matches!(role, Role::BlindRecipients | Role::ReturnPath) {
            self.kept.extend(list.field.unwrap_or(field.text));
        }
        Ok(())
    }

    fn is_resent(&self) -> bool {
        !self.resent.present.is_empty()
    }

    /// Warns of any that cannot be read, since they will get no mail.
    pub fn take_recipients(&mut self) -> Vec<Address> {
        let block = if self.is_resent() { &mut self.resent } else { &mut self.original };
        for fault in &block.faults {
            log::warning(format_args!("recipients are left out: {fault}"));
        }
        std::mem::take(&mut block.recipients)
    }

    /// For a caller who names none.
    pub fn sender(&self) -> Result<Address, Failure> {
        let caller = self.caller;
        let is_verp = caller.wishes(Wish::SenderPerRecipient);
        let sender = match &self.return_path {
            Some(sender) => sender.clone(),
            None => {
                let mut user = caller.sender_user.as_ref().unwrap_or(&caller.user).to_vec();
                if caller.wishes(Wish::SenderPerMessage) {
                    write!(user, "-{}.{}", self.now, std::process::id())?;
                }
                user.extend(is_verp.then_some(b'-'));
                self.own_address(&user, caller.sender_host.as_ref().or(caller.host.as_ref()))?
            }
        };
        Ok(if is_verp && !sender.is_null() {
            Address::new([sender.as_bytes(), b"-@[]"].concat())
        } else {
            sender
        })
    }

    /// Writes the missing fields, and then the kept ones.
    pub fn write(self, id_host: &BStr, header: &mut Vec<u8>) -> Result<(), Failure> {
        let (block, prefix) = if self.is_resent() { (&self.resent, "Resent-") } else { (&self.original, "") };
        let lacks = |role| !block.present.contains(&role);
        let mut add = |name: &str, value: &[u8]| {
            header.extend([prefix.as_bytes(), name.as_bytes(), b": ", value, b"\n"].concat())
        };
        if lacks(Role::Date) {
            add("Date", date::header(self.now).to_string().as_bytes());
        }
        if lacks(Role::MessageId) {
            let time = Timestamp::from_second(self.now.cast_signed()).map_err(Failure::temporary)?;
            let unique = format!("<{}.{}.qmail@", time.strftime("%Y%m%d%H%M%S"), std::process::id());
            add("Message-ID", &[unique.as_bytes(), id_host, b">"].concat());
        }
        if lacks(Role::From) {
            add("From", &self.author()?);
        }
        if lacks(Role::ShownRecipients) {
            add("Cc", b"recipient list not shown: ;");
        }
        if !self.is_resent() && lacks(Role::FollowupTo) {
            let lists = self.caller.subscriptions()?;
            if !lists.is_empty() && block.shown.iter().any(|address| lists.contains(&address.key())) {
                add("Mail-Followup-To", &bstr::join(",\n  ", block.shown.iter().rev().map(Address::quoted)));
            }
        }
        header.extend(self.kept);
        Ok(())
    }

    fn author(&self) -> Result<Vec<u8>, Failure> {
        let address = self.own_address(&self.caller.user, self.caller.host.as_ref())?.quoted();
        let Some(name) = &self.caller.name else { return Ok(address.into()) };
        let name = one_line(name).replace("\\", "\\\\");
        Ok(if self.caller.wishes(Wish::NameAsComment) {
            [&address[..], b" (", &name.replace("(", "\\(").replace(")", "\\)"), b")"].concat()
        } else {
            [b"\"", &name.replace("\"", "\\\"")[..], b"\" <", &address, b">"].concat()
        })
    }

    fn own_address(&self, user: &[u8], host: Option<&BString>) -> Result<Address, Failure> {
        let host = host.map(|host| settings::host(host)).transpose();
        let host = host.map_err(|cause| Failure::permanent(format!("the sender's host: {cause}")))?;
        self.completion.complete_parts(user, &host.unwrap_or_default())
    }
}
