//! `qmail-queue`. It passes the message to the running `queue-submit` as its caller, and uses its
//! set-id privilege only to write the queue itself when nothing is running.

use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nextmail_control::{Accounts, Settings, layout};
use nextmail_ipc::Link;
use nextmail_ipc::submit::{self, NotQueued, Request};
use nextmail_mail::{Envelope, Origin};
use nextmail_oneshot::queue_exit::{
    ADDRESS_TOO_LONG, BAD_CONFIGURATION, NO_QUEUE, NO_ROOT, READ_FAILED, REFUSED, WRITE_FAILED,
};
use nextmail_oneshot::{Failure, Spool, envelope};
use nextmail_queue::Deposit;
use nextmail_system::{Ids, SetId};

use crate::{inspection, submission};

/// A caller that never finishes is cut off, as in qmail.
const LONGEST_RUN_SECONDS: u32 = 86_400;

fn failure<E: std::fmt::Display>(code: u8, what: &str) -> impl Fn(E) -> Failure {
    move |error| Failure { code, text: format!("{what}: {error}") }
}

fn not_queued(refusal: impl Into<NotQueued>) -> Failure {
    let refusal = refusal.into();
    let code = match refusal {
        NotQueued::BadAddress => ADDRESS_TOO_LONG,
        _ if refusal.is_permanent() => REFUSED,
        _ => WRITE_FAILED,
    };
    Failure { code, text: refusal.to_string() }
}

pub fn run() -> Result<u8, Failure> {
    nextmail_system::process::distrust_caller(LONGEST_RUN_SECONDS).map_err(not_queued)?;
    nextmail_system::process::allow_more_memory().map_err(not_queued)?;
    let privilege = SetId::suspend().map_err(not_queued)?;
    let root = nextmail_oneshot::enter_root().map_err(|failure| Failure { code: NO_ROOT, ..failure })?;
    let mut spool = Spool::default();
    read_message(&mut spool)?;
    let envelope = envelope::read()?;
    let origin = Origin::QueueProgram(std::process::id());
    match spool.offer_to_daemon(Path::new("."), &origin, &envelope) {
        Some(receipt) => _ = receipt.map_err(not_queued)?,
        None => {
            let caller = Ids::current();
            let may_use_privilege = is_own_installation(&root);
            if may_use_privilege { privilege.resume() } else { privilege.give_up() }.map_err(not_queued)?;
            deposit(caller, origin, spool, envelope)?;
        }
    }
    Ok(0)
}

/// Whether the working directory is where this program is installed, and only root can have put it there.
fn is_own_installation(root: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let is_roots = |path: &str| {
        Path::new(path)
            .symlink_metadata()
            .is_ok_and(|found| found.uid() == 0 && (found.is_symlink() || found.mode() & 0o022 == 0))
    };
    let here = identity(Path::new("."));
    here.is_some()
        && here == identity(root)
        && here == identity(&nextmail_oneshot::own_root())
        && [".", layout::BIN].into_iter().all(is_roots)
}

fn deposit(caller: Ids, origin: Origin, mut spool: Spool, envelope: Envelope) -> Result<(), Failure> {
    let accounts = Accounts::load().map_err(failure(BAD_CONFIGURATION, "cannot read the control files"))?;
    if Ids::current().is_root() {
        let queue =
            Path::new(layout::QUEUE).metadata().map_err(failure(NO_QUEUE, "cannot find the queue"))?;
        Ids { uid: queue.uid(), gid: queue.gid() }.assume().map_err(not_queued)?;
    }
    let mut deposit =
        Deposit::begin(Path::new(layout::QUEUE)).map_err(failure(NO_QUEUE, "cannot write to the queue"))?;
    let id = deposit.id;
    let received =
        submission::received_line(&accounts, caller.uid, &origin, id, deposit.born).map_err(not_queued)?;
    deposit.write(received.as_bytes()).map_err(not_queued)?;
    let write = |bytes: &[u8]| {
        submission::check_room(deposit.free_bytes()?, &origin, bytes).and_then(|()| deposit.write(bytes))
    };
    spool.replay(write).map_err(not_queued)?;
    inspection::inspect(&origin, &envelope, deposit.content().map_err(not_queued)?).map_err(not_queued)?;
    deposit.commit(caller.uid, origin, envelope).map_err(not_queued)?;
    // NextMail may have started meanwhile, and listed the queue before the message was there.
    let _ = Link::connect(layout::SUBMIT_SOCKET, submit::TIMEOUT)
        .and_then(|mut link| link.send(&Request::Deposited(id)));
    Ok(())
}

fn read_message(spool: &mut Spool) -> Result<(), Failure> {
    let mut input = BufReader::with_capacity(64 << 10, io::stdin().lock());
    while let bytes @ [_, ..] = input.fill_buf().map_err(failure(READ_FAILED, "cannot read the message"))? {
        spool.write(bytes).map_err(not_queued)?;
        let length = bytes.len();
        input.consume(length);
    }
    Ok(())
}
