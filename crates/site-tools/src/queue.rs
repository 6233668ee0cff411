//! What `qmail-qstat` and `qmail-qread` share.

use std::io;

use nextmail_control::layout;
use nextmail_mail::MessageId;
use nextmail_oneshot::Failure;
use nextmail_queue::{Entry, Progress, Queue};
use nextmail_system::Ids;

/// Each message in the queue, by rising id. Root becomes the queue's reader first.
pub fn messages() -> Result<impl Iterator<Item = (MessageId, io::Result<(Entry, Progress)>)>, Failure> {
    let root = nextmail_oneshot::enter_root()?;
    let reader = crate::accounts::of(&root)?.qmails;
    if Ids::current().is_root() {
        if reader.is_root() {
            return Err(Failure::temporary(
                "control/ids is missing; restore it, since it says who reads the queue",
            ));
        }
        reader.assume()?;
    }
    let queue = Queue::at(layout::QUEUE);
    // A caller who could list the messages but not their progress would be told wrong things.
    let listed = std::fs::read_dir(queue.progress_directory()).and_then(|_| queue.ids());
    let mut ids = listed.map_err(|error| {
        let needs = format!(" (this needs root, or UID {})", reader.uid);
        let hint = if error.kind() == io::ErrorKind::PermissionDenied { &needs } else { "" };
        Failure::temporary(format_args!("cannot read the queue: {error}{hint}"))
    })?;
    ids.sort_unstable();
    Ok(ids.into_iter().filter_map(move |id| match queue.load(id).transpose()? {
        Ok((_, progress)) if progress.deleted => None,
        Err(_) if queue.is_deleted(id) => None,
        loaded => Some((id, loaded)),
    }))
}

/// qmail calls this preprocessed.
pub fn is_routed(progress: &Progress) -> bool {
    progress.recipients().iter().all(|status| status.route.is_some() || !status.is_pending())
}
