//! One message, from its first piece to its receipt.

use std::io;

use nextmail_ipc::submit::{NotQueued, Queued, Receipt};
use nextmail_mail::{Address, Envelope, Origin, date};
use nextmail_queue::Draft;
use nextmail_system::log;

use crate::{Submitter, inspection};

/// New mail leaves this much free, so that the mail already here can record progress and bounce.
const RESERVE_BYTES: u64 = 8 << 20;

pub struct Submission<'a> {
    submitter: &'a Submitter,
    uid: u32,
    origin: Origin,
    /// After a failure the rest of the message is read and dropped, so that the client gets the cause.
    draft: Result<Draft<'a>, NotQueued>,
}

impl<'a> Submission<'a> {
    pub fn begin(submitter: &'a Submitter, uid: u32, origin: Origin) -> io::Result<Self> {
        let accounts = &submitter.accounts;
        let how = match origin {
            Origin::Network { .. } if uid == accounts.qmaild.uid => "from network".into(),
            Origin::Bounce if uid == accounts.qmails.uid => "for bounce".into(),
            Origin::Forward | Origin::Local if accounts.separated && uid == accounts.alias.uid => {
                "by alias".into()
            }
            Origin::Forward | Origin::Local => format!("by uid {uid}"),
            _ => return Err(io::Error::other("it claimed an origin that is another program's")),
        };
        let mut draft = submitter.writer.draft();
        // The id stands where qmail has its process id, as it does in the 250 reply and the log.
        let received =
            format!("Received: (qmail {} invoked {how}); {}\n", draft.id, date::header(draft.born));
        draft.write(received.as_bytes())?;
        Ok(Self { submitter, uid, origin, draft: Ok(draft) })
    }

    pub fn write(&mut self, content: &[u8]) {
        let Ok(draft) = &mut self.draft else { return };
        let reserve = if self.origin == Origin::Bounce { 0 } else { RESERVE_BYTES };
        let written =
            self.submitter.writer.free_bytes().and_then(|free| match free < reserve + content.len() as u64 {
                true => Err(io::ErrorKind::StorageFull.into()),
                false => draft.write(content),
            });
        if let Err(error) = written {
            self.draft = Err(cannot_write(error));
        }
    }

    pub fn commit(self, envelope: Envelope) -> Receipt {
        let draft = self.draft?;
        let addresses =
            envelope.recipients.iter().map(|recipient| &recipient.address).chain([&envelope.sender]);
        for address in addresses.map(Address::as_bytes) {
            if address.len() > Address::MAX_LENGTH || address.contains(&0) {
                return Err(NotQueued::BadAddress);
            }
        }
        inspection::inspect(&self.origin, draft.content())?;
        let queued = Queued { id: draft.id, born: draft.born };
        draft.commit(self.uid, self.origin, envelope).map_err(cannot_write)?;
        Ok(queued)
    }
}

fn cannot_write(error: io::Error) -> NotQueued {
    let refusal = NotQueued::from(error);
    log::alert(&refusal);
    refusal
}
