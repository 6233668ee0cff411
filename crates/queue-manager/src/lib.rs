//! `queue-manager`: takes each message from its arrival until every recipient is settled.
//!
//! A message is in memory only while something holds it. `intake` loads it and makes jobs, `lanes`
//! decide whose turn it is, `delivery` hands a job over, and `settling` records what is left to do.

mod chores;
mod delivery;
mod directory;
mod feed;
mod intake;
mod lanes;
mod log;
mod message;
mod schedule;
mod settings;
mod settling;
mod slots;

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};
use std::{io, thread};

use anyhow::Context;
use nextmail_control::{Accounts, Settings, layout};
use nextmail_ipc::manager::Ordered;
use nextmail_ipc::{Link, inherited};
use nextmail_mail::Order;
use nextmail_oneshot::SitePrograms;
use nextmail_queue::{Channel, Event, Queue};
use nextmail_system::process;
use nextmail_system::sandbox::Sandbox;
use nextmail_system::signals::{Signal, Signals};

pub use settings::ManagerSettings;

struct Manager {
    settings: ManagerSettings,
    /// The site's `QMAILREMOTE` takes one recipient, so each is a job of its own.
    has_remote_program: bool,
    queue: Queue,
    schedule: schedule::Schedule,
    slots: [slots::Slots; 2],
    links: delivery::Links,
    directory: directory::Directory,
    settling: settling::Settling,
    feed: feed::Feed,
    log: log::Log,
    starter: process::ThreadStarter,
}

pub fn run() -> anyhow::Result<()> {
    process::exit_on_panic();
    let signals = Signals::block(&[Signal::SIGTERM, Signal::SIGHUP, Signal::SIGALRM])?;
    let mut sockets = nextmail_control::inherit()?;
    let listener: UnixListener = sockets.one(inherited::LISTENER)?;
    let (settings, accounts) = (ManagerSettings::load()?, Accounts::load()?);
    let queue = Queue::at(layout::QUEUE);
    let progress = queue.progress_directory().to_string_lossy().into_owned();
    Sandbox { read: &[layout::QUEUE], write: &[&progress], network: false }.enter()?;
    let only_manager = File::open(&progress).context("cannot open the queue")?;
    only_manager.try_lock().context("another queue-manager has the queue")?;

    let manager: &Manager = Box::leak(Box::new(Manager {
        slots: Channel::ALL.map(|channel| slots::Slots::new(channel, &settings)),
        log: log::Log::new(settings.concurrency),
        settings,
        has_remote_program: SitePrograms::replace_remote(),
        queue,
        schedule: Default::default(),
        links: Default::default(),
        directory: Default::default(),
        settling: Default::default(),
        feed: Default::default(),
        starter: process::ThreadStarter::new(),
    }));
    // Under `qmail-start` the supervisor is our child. Nothing works without it, and it stops when we do.
    for mut supervisor in sockets.all::<UnixStream>(inherited::PARENT) {
        thread::spawn(move || {
            let _ = io::copy(&mut supervisor, &mut io::sink());
            nextmail_system::log::fatal("the supervisor has died");
        });
    }
    thread::spawn(|| manager.follow_queue());
    thread::spawn(|| manager.report_finished());
    thread::spawn(|| manager.retry_when_due());
    thread::spawn(|| manager.slots[Channel::Local as usize].end_rests(manager));
    thread::spawn(|| manager.save_progress());
    thread::spawn(|| manager.send_notices());
    let allowance = move |uid| if uid == accounts.qmails.uid || uid == 0 { 16 } else { 0 };
    thread::spawn(move || nextmail_ipc::serve(&listener, allowance, |link, _| manager.take_orders(link)));

    loop {
        match signals.next() {
            Signal::SIGHUP => manager.directory.reload(),
            Signal::SIGALRM => {
                manager.links.end_back_off();
                manager.schedule.make_all_due();
            }
            _ => break,
        }
    }
    manager.slots.iter().for_each(slots::Slots::close);
    manager.log.exiting_soon();
    manager.slots.iter().for_each(slots::Slots::wait_until_idle);
    // Their routes are then saved, and hold after the restart.
    manager.withdraw_jobs(|_| true);
    manager.settling.wait_until_idle();
    manager.feed.wait_until_idle();
    manager.log.exiting();
    Ok(())
}

impl Manager {
    fn take_orders(&'static self, mut link: Link) -> io::Result<()> {
        loop {
            let Ordered { order, ids } = link.receive()?;
            let is_to_try = matches!(order, Order::Retry | Order::Release);
            if is_to_try {
                self.links.end_back_off();
            }
            for &id in &ids {
                // One that is not in memory will find the order in its progress file.
                if let Some(message) = self.schedule.in_memory(id)
                    && let Some(state) = &mut *message.state.lock()
                {
                    state.progress.apply(Event::Ordered(order));
                }
                // Forced, since a retry time that we were still saving may follow the order in the file.
                self.schedule.wake(id, is_to_try);
            }
            if !is_to_try {
                let ids: HashSet<_> = ids.into_iter().collect();
                self.withdraw_jobs(|job| ids.contains(&job.entry.id));
            }
            link.send(&())?;
        }
    }
}
