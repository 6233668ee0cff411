//! Asking `directoryd`.

use std::io;
use std::time::Duration;

use nextmail_control::layout;
use nextmail_ipc::directory::{Answer, BATCH, Destination, Located, Placement, Request};
use nextmail_ipc::mailbox::WorkerId;
use nextmail_ipc::{Link, Pool};
use nextmail_mail::Route;
use nextmail_system::log;
use serde::de::DeserializeOwned;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Directory(Pool);

fn connect() -> io::Result<Link> {
    Link::connect(layout::DIRECTORY_SOCKET, TIMEOUT)
}

impl Directory {
    /// One placement for each destination, in order.
    pub fn place(&self, mut destinations: Vec<Destination>) -> io::Result<Vec<Placement>> {
        let mut placements = Vec::new();
        let mut rest = destinations.drain(..).peekable();
        while rest.peek().is_some() {
            placements
                .extend(self.ask::<Vec<Placement>>(&Request::Place(rest.by_ref().take(BATCH).collect()))?);
        }
        Ok(placements)
    }

    pub fn locate(&self, route: &Route) -> io::Result<Located> {
        self.ask(&Request::Locate(route.clone()))
    }

    pub fn worker(&self, worker: WorkerId) -> io::Result<Link> {
        let (answer, socket) = self.0.exchange((), connect, |link| {
            link.send(&Request::Worker(worker))?;
            link.receive_with::<Answer<()>>()
        })?;
        answer.map_err(io::Error::other)?;
        Ok(Link::new(socket.ok_or_else(|| io::Error::other("no worker came from the directory"))?.into()))
    }

    pub fn reload(&self) {
        if let Err(error) = self.ask::<()>(&Request::Reload) {
            log::warning(format_args!("cannot reread the control files: {error}"));
        }
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        let answer: io::Result<Answer<T>> = self.0.exchange((), connect, |link| link.ask(request));
        answer
            .map_err(|error| io::Error::other(format!("the directory does not answer: {error}")))?
            .map_err(io::Error::other)
    }
}
