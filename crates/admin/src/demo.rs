//! `nextmail demo`: the real programs, in a temporary directory, on loopback only.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use nextmail_control::layout;
use nextmail_install::as_user;
use nextmail_mail::Quota;
use nextmail_smtp::client::Reply;
use nextmail_system::signals::{Signal, Signals};
use nextmail_system::{Ids, process};
use nix::unistd::Pid;

use crate::site::Site;
use crate::{init, user};

const DOMAIN: &str = "example.test";
const ADDRESS: &str = "demo@example.test";
const PATIENCE: Duration = Duration::from_secs(30);

const MESSAGE: &str = "From: sender@example.org\r\nTo: demo@example.test\r\nSubject: Hello from NextMail\r\n\
    Content-Type: text/plain; charset=utf-8\r\n\r\nHello! Привет! 你好!\r\n.";

#[derive(clap::Args)]
pub struct Options {
    /// Keep running until Ctrl-C, to send it mail of your own
    #[arg(long)]
    keep: bool,
}

/// Stops the supervisor when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = nix::sys::signal::kill(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGTERM);
        let _ = self.0.wait();
    }
}

pub fn run(options: &Options) -> Result<()> {
    let interruptions = Signals::block(&[Signal::SIGINT, Signal::SIGTERM])?;
    let root = tempfile::Builder::new().prefix("nextmail-demo.").tempdir()?;
    init::run(
        root.path(),
        &init::Options { domain: DOMAIN.into(), hostname: None, first_id: nextmail_install::FIRST_ID },
    )?;
    let site = Site::enter(root.path())?;
    user::add(&site, ADDRESS, &user::hash_password(&process::random::<16>()?)?, Quota::default())?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    fs::write(layout::in_control("listen"), format!("smtp {address}\n"))?;
    // Not even a bounce leaves this machine.
    fs::write(layout::in_control("concurrencyremote"), "0\n")?;

    println!("Starting NextMail in {}, with SMTP on {address}.\n", site.root.display());
    let running =
        Running(Command::new(layout::in_bin("nextmail")).arg("--root").arg(&site.root).arg("run").spawn()?);
    send(address)?;
    let new = user::maildir(&site, ADDRESS)?.join("new");
    let (path, text) = wait_for_mail(site.accounts.vpopmail, &new)?;
    let running = options.keep.then_some(running);
    println!("\nDelivered to {}:\n\n{text}", path.display());
    if running.is_some() {
        println!(
            "Send more to {ADDRESS} at {address}, and try `nextmail --root {} --help`. Ctrl-C ends it.",
            site.root.display()
        );
        interruptions.next();
    }
    Ok(())
}

fn patiently<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(20)),
            result => return result,
        }
    }
}

fn send(address: SocketAddr) -> Result<()> {
    let mut stream = patiently(|| Ok(TcpStream::connect(address)?)).context("NextMail did not start")?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let recipient = format!("RCPT TO:<{ADDRESS}>");
    for line in
        ["", "EHLO client.example.org", "MAIL FROM:<sender@example.org>", &recipient, "DATA", MESSAGE, "QUIT"]
    {
        if !line.is_empty() {
            stream.write_all(format!("{line}\r\n").as_bytes())?;
        }
        let (mut input, mut buffer) = (Vec::new(), [0; 1024]);
        let reply = loop {
            if let Some((reply, _)) = Reply::parse(&input).map_err(|_| anyhow!("the reply is not SMTP"))? {
                break reply;
            }
            let amount = stream.read(&mut buffer)?;
            ensure!(amount > 0, "the server hung up");
            input.extend(&buffer[..amount]);
        };
        ensure!(reply.code < 400, "the server said: {}", reply.text);
    }
    Ok(())
}

fn wait_for_mail(owner: Ids, new: &Path) -> Result<(PathBuf, String)> {
    as_user(owner, || {
        let path =
            patiently(|| Ok(fs::read_dir(new)?.next().context("the message did not arrive")??.path()))?;
        Ok((path.clone(), fs::read_to_string(path)?))
    })
}
