//! One message, from its first piece to its receipt.

use std::io;

use nextmail_control::Accounts;
use nextmail_ipc::submit::{NotQueued, Queued, Receipt};
use nextmail_mail::{Envelope, MessageId, Origin, date};
use nextmail_queue::Draft;
use nextmail_system::{Ids, log};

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
        let mut draft = submitter.writer.draft();
        draft.write(received_line(&submitter.accounts, uid, &origin, draft.id, draft.born)?.as_bytes())?;
        Ok(Self { submitter, uid, origin, draft: Ok(draft) })
    }

    pub fn write(&mut self, content: &[u8]) {
        let Ok(draft) = &mut self.draft else { return };
        let room =
            self.submitter.writer.free_bytes().and_then(|free| check_room(free, &self.origin, content));
        let written = room.and_then(|()| draft.write(content));
        if let Err(error) = written {
            self.draft = Err(cannot_write(error));
        }
    }

    pub fn commit(self, envelope: Envelope) -> Receipt {
        let draft = self.draft?;
        inspection::inspect(&self.origin, &envelope, draft.content())?;
        let queued = Queued { id: draft.id, born: draft.born };
        draft.commit(self.uid, self.origin, envelope).map_err(cannot_write)?;
        Ok(queued)
    }
}

/// Fails if `uid` may not claim that origin.
pub fn received_line(
    accounts: &Accounts,
    uid: u32,
    origin: &Origin,
    id: MessageId,
    born: u64,
) -> io::Result<String> {
    let is = |account: Ids| uid == account.uid;
    let how = match origin {
        Origin::Network { .. } if is(accounts.qmaild) => "from network".into(),
        Origin::Bounce if is(accounts.qmails) => "for bounce".into(),
        Origin::Network { .. } | Origin::Bounce => {
            return Err(io::Error::other("it claimed an origin that is another program's"));
        }
        _ if accounts.separated && is(accounts.alias) => "by alias".into(),
        _ if accounts.separated && is(accounts.qmaild) => "from network".into(),
        _ if accounts.separated && is(accounts.qmails) => "for bounce".into(),
        _ => format!("by uid {uid}"),
    };
    Ok(format!("Received: (qmail {} invoked {how}); {}\n", origin.receipt_number(id), date::header(born)))
}

pub fn check_room(free_bytes: u64, origin: &Origin, content: &[u8]) -> io::Result<()> {
    let reserve = if *origin == Origin::Bounce { 0 } else { RESERVE_BYTES };
    if free_bytes < reserve + content.len() as u64 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

fn cannot_write(error: io::Error) -> NotQueued {
    let refusal = NotQueued::from(error);
    log::alert(&refusal);
    refusal
}
