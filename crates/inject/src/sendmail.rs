//! The command line of `sendmail`, under each of its names, and of `datemail`.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use bstr::{BString, ByteSlice};
use lexopt::Arg::{Short, Value};
use nextmail_control::layout;
use nextmail_mail::{Notify, Return};
use nextmail_oneshot::Failure;

use crate::caller::{Caller, variable};
use crate::injection::{Request, inject};
use crate::predate;

const USAGE: &str = "usage: sendmail [-t] [-f sender] [-F name] [-N events] [-R hdrs|full] [-V id] \
                     [recipient...], or -bs, or -bp";

/// RFC 3461 §4.4.
const LONGEST_ENVELOPE_ID: usize = 100;

/// What `qmail-smtpd` is told of a client that no network server has described.
const LOCAL_CLIENT: [(&str, &str); 8] = [
    ("PROTO", "TCP"),
    ("TCPLOCALHOST", "localhost"),
    ("TCPLOCALIP", "127.0.0.1"),
    ("TCPREMOTEHOST", "localhost"),
    ("TCPREMOTEIP", "127.0.0.1"),
    ("TCPREMOTEINFO", "sendmail-bs"),
    ("DATABYTES", "0"),
    ("RELAYCLIENT", ""),
];

enum Task {
    Inject { request: Request, name: Option<BString> },
    SpeakSmtp,
    ListQueue,
}

pub fn run() -> Result<u8, Failure> {
    run_with_lead(b"")
}

pub fn run_as_datemail() -> Result<u8, Failure> {
    run_with_lead(predate::local_date_field().as_bytes())
}

fn run_with_lead(lead: &[u8]) -> Result<u8, Failure> {
    let task = read_options().map_err(|error| Failure::permanent(format!("{error}; {USAGE}")))?;
    let called = std::env::args_os().next().unwrap_or_default();
    match (task, Path::new(&called).file_name().unwrap_or_default().as_bytes()) {
        (Task::SpeakSmtp, _) => Err(become_program(
            "qmail-smtpd",
            if variable(&["PROTO"]).is_none() { &LOCAL_CLIENT } else { &[] },
        )),
        (Task::ListQueue, _) | (_, b"mailq") => Err(become_program("qmail-qread", &[])),
        (_, b"newaliases") => Err(Failure::permanent(
            "there is no alias database to rebuild: aliases are .qmail files, and work at once. \
             A site with fastforward must run that package's newaliases",
        )),
        (Task::Inject { request, name }, _) => {
            let caller = caller(request.sender.as_ref(), name);
            inject(request, &caller, lead)
        }
    }
}

fn read_options() -> Result<Task, lexopt::Error> {
    let (mut options, mut request, mut name) = (nextmail_oneshot::options(), Request::default(), None);
    while let Some(option) = options.next()? {
        match option {
            Short('t') => request.adds_header_recipients = true,
            Short('f' | 'r') => request.sender = Some(without_brackets(options.value()?)),
            Short('F') => name = Some(options.value()?.into_vec().into()),
            Short('N') => {
                let notify = Notify::parse(options.value()?.as_bytes());
                request.notify = Some(notify.ok_or("-N takes never, or a list of success,failure,delay")?);
            }
            Short('R') => {
                let returned = Return::parse(options.value()?.as_bytes());
                request.returned = Some(returned.ok_or("-R takes hdrs or full")?);
            }
            Short('V') => request.envelope_id = Some(envelope_id(options.value()?.into_vec())?),
            Short('b') => match options.value()?.as_bytes() {
                [b'm', ..] => {}
                [b'p', ..] => return Ok(Task::ListQueue),
                [b's', ..] => return Ok(Task::SpeakSmtp),
                mode => return Err(format!("there is no mode -b{}", mode.as_bstr()).into()),
            },
            Short('i' | 'm' | 'v' | 'x') => {}
            Short('B' | 'e' | 'o' | 'p') => _ = options.value()?,
            Short('E' | 'J') => _ = options.optional_value(),
            Value(first) => {
                request.recipients =
                    std::iter::once(first).chain(options.raw_args()?).map(without_brackets).collect();
            }
            other => return Err(other.unexpected()),
        }
    }
    Ok(Task::Inject { request, name })
}

/// Programs written for other mail systems pass `<>`, `<address>` and `Name <address>`.
fn without_brackets(argument: OsString) -> BString {
    let argument = argument.as_bytes();
    let inside = argument.strip_suffix(b">").and_then(|rest| rest.rsplit_once_str("<"));
    // What stands before it could be another address, which must not vanish.
    inside
        .filter(|(name, _)| name.find_byteset("@<").is_none())
        .map_or(argument, |(_, address)| address)
        .into()
}

fn envelope_id(id: Vec<u8>) -> Result<BString, String> {
    if (1..=LONGEST_ENVELOPE_ID).contains(&id.len()) && id.iter().all(|byte| matches!(byte, b' '..=b'~')) {
        Ok(id.into())
    } else {
        Err(format!("-V takes 1 to {LONGEST_ENVELOPE_ID} printable ASCII characters"))
    }
}

/// `-f` gives the author's address too, and drops the name. `-F` ranks as `MAILNAME`.
fn caller(sender: Option<&BString>, name: Option<BString>) -> Caller {
    let mut caller = Caller::from_environment();
    if let Some((user, host)) = sender.map(|sender| sender.rsplit_once_str("@").unwrap_or((sender, b""))) {
        (caller.user, caller.host, caller.name) = (user.into(), Some(host.into()), None);
    } else if name.is_some() {
        caller.name = variable(&["QMAILNAME"]).or(name);
    }
    caller
}

/// Returns only if it fails. A build that is not installed has its programs side by side.
fn become_program(name: &str, variables: &[(&str, &str)]) -> Failure {
    let installed = nextmail_oneshot::root().join(layout::BIN).join(name);
    let beside = std::env::current_exe().ok().filter(|_| !installed.exists());
    let program = beside.map_or(installed, |own| own.with_file_name(name));
    let error = Command::new(&program).envs(variables.iter().copied()).exec();
    Failure::temporary(format!("cannot run {}: {error}", program.display()))
}
