//! `qmail-remote`: one attempt, by the code of `remote-send`, in the caller's own process.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;

use nextmail_ipc::delivery::{MOST_RECIPIENTS, RemoteJob};
use nextmail_mail::{Address, Envelope, Outcome, domain};
use nextmail_oneshot::Failure;

use crate::content::Content;
use crate::reports::{self, Attempted};
use crate::transaction::Transaction;
use crate::{RemoteSettings, Sender};

/// Always gives 0: the reports say what happened.
pub fn run() -> Result<u8, Failure> {
    // A caller may read standard error as part of the reports, as qmail-rspawn does.
    nextmail_system::log::silence();
    let print = |reports: Vec<u8>| _ = io::stdout().write_all(&reports).and(io::stdout().flush());
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime.block_on(async {
            let sender = Sender::default();
            print(
                send(&sender)
                    .await
                    .map_or_else(|outcome| reports::for_message(&outcome), |all| reports::write(&all)),
            );
            sender.hosts.close_all().await;
        }),
        Err(error) => {
            print(reports::for_message(&Outcome::deferral("4.3.0", format_args!("Cannot start: {error}."))))
        }
    }
    Ok(0)
}

async fn send(sender: &Sender) -> Result<Vec<Attempted>, Outcome> {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(OsStringExt::into_vec).collect();
    let Some(([host, from], recipients @ [_, ..])) = arguments.split_first_chunk() else {
        return Err(Outcome::failure("5.3.5", "Usage: qmail-remote HOST SENDER RECIPIENT..."));
    };
    let settings: RemoteSettings = nextmail_oneshot::load(&nextmail_oneshot::root()).map_err(|faults| {
        Outcome::deferral("4.3.0", format_args!("Cannot use the control files: {faults}."))
    })?;
    let unreadable = |error| Outcome::deferral("4.3.0", format_args!("Cannot read the message: {error}."));
    let mut content = message().and_then(Content::rest_of).map_err(unreadable)?;
    let eight_bit = content.is_eight_bit().await.map_err(unreadable)?;

    let mut attempted = Vec::new();
    for recipients in recipients.chunks(MOST_RECIPIENTS) {
        let envelope = Envelope::new(Address::new(&from[..]), recipients.iter().cloned().map(Address::new));
        let job = RemoteJob { envelope, eight_bit, waits_for_host: true, retry_round: 0 };
        let mut transaction = Transaction::new(&job, &mut content);
        let outcomes = sender.deliver(&settings, &domain::key(host), &mut transaction).await;
        let each = outcomes.into_iter().zip(transaction.rcpt_taken);
        attempted.extend(each.map(|(outcome, was_taken)| Attempted { outcome, was_taken }));
    }
    Ok(attempted)
}

/// A pipe is copied: SIZE comes before the message, and a second host needs it again.
fn message() -> io::Result<File> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    if input.metadata()?.is_file() {
        return Ok(input);
    }
    nextmail_dotqmail::private_copy(&mut BufReader::with_capacity(64 << 10, input))
}
