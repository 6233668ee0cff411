//! `nextmail queue`. It works on the files, so it is the same whether or not NextMail is running.

mod selection;
mod view;

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nextmail_control::layout;
use nextmail_ipc::Link;
use nextmail_ipc::manager::{BATCH, Ordered};
use nextmail_mail::{MessageId, Order};
use nextmail_queue::{Event, Queue};
use nextmail_system::disk;

use crate::site::Site;
use selection::Selection;

/// Progress files that are written before they are synced together.
const SYNC_BATCH: usize = 256;

const MANAGER_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List waiting messages, oldest first
    List {
        #[command(flatten)]
        selection: Selection,
        /// One JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Print messages, each after its envelope and progress
    Show {
        #[command(flatten)]
        selection: Selection,
        /// Only the content, byte for byte
        #[arg(long)]
        raw: bool,
    },
    /// Try messages now, whatever their retry time
    Retry(Selection),
    /// Stop trying messages until they are released
    Hold(Selection),
    /// Let held messages go, and try them now
    Release(Selection),
    /// Remove messages, without a bounce
    Delete(Selection),
}

impl Command {
    pub fn run(self, site: &Site) -> Result<()> {
        nextmail_install::may_become(site.accounts.qmails)?;
        site.accounts.qmails.assume()?;
        let (queue, mut out) = (Queue::at(layout::QUEUE), io::BufWriter::new(io::stdout().lock()));
        match self {
            Self::List { selection, json } => selection.for_each(&queue, |message| match json {
                true => view::json(&mut out, &message),
                false => view::summary(&mut out, &message),
            }),
            Self::Show { selection, raw } => {
                selection.required()?.for_each(&queue, |message| view::whole(&mut out, &queue, &message, raw))
            }
            Self::Retry(selection) => give(&queue, Order::Retry, selection),
            Self::Hold(selection) => give(&queue, Order::Hold, selection),
            Self::Release(selection) => give(&queue, Order::Release, selection),
            Self::Delete(selection) => give(&queue, Order::Delete, selection),
        }?;
        Ok(out.flush()?)
    }
}

fn give(queue: &Queue, order: Order, selection: Selection) -> Result<()> {
    let selection = selection.required()?;
    let (mut ids, mut spared) = (Vec::new(), 0);
    selection.for_each(queue, |message| {
        let is_held = message.loaded.as_ref().is_ok_and(|(_, progress)| progress.held);
        match order {
            Order::Delete if selection.leaves_out_a_recipient(&message) => {
                eprintln!(
                    "{} also waits for other recipients, so it is kept; delete it by its id alone",
                    message.id
                );
                spared += 1;
            }
            Order::Retry if is_held => eprintln!("{} is held; release it instead", message.id),
            Order::Release if !is_held => {}
            _ => ids.push(message.id),
        }
        Ok(())
    })?;
    for ids in ids.chunks(BATCH) {
        record(queue, order, ids).context("cannot write to the queue")?;
        tell_manager(order, ids)
            .map_err(|error| anyhow::anyhow!("it is recorded, but queue-manager does not answer: {error}"))?;
    }
    let done = ["to be tried now", "held", "released", "deleted"][order as usize];
    println!("{} message{} {done}", ids.len(), if ids.len() == 1 { "" } else { "s" });
    ensure!(spared == 0, "{spared} kept");
    Ok(())
}

fn record(queue: &Queue, order: Order, ids: &[MessageId]) -> io::Result<()> {
    let events = [Event::Ordered(order)];
    for ids in ids.chunks(SYNC_BATCH) {
        let files = ids.iter().map(|&id| queue.record(id, &events, None)).collect::<io::Result<Vec<_>>>()?;
        if events[0].must_be_durable() {
            files.iter().for_each(disk::start_writing);
            files.iter().try_for_each(File::sync_data)?;
        }
    }
    queue.sync_progress()
}

fn tell_manager(order: Order, ids: &[MessageId]) -> io::Result<()> {
    let told = Link::connect(layout::MANAGER_SOCKET, MANAGER_WAIT)
        .and_then(|mut link| link.ask(&Ordered { order, ids: ids.into() }));
    match told {
        // It is not running, or is restarting, and will read the order when it starts.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
                || Link::is_closed(&error) =>
        {
            Ok(())
        }
        told => told,
    }
}
