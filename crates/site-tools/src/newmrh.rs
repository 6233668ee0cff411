//! `qmail-newmrh`.

use nextmail_control::{Control, DomainList, layout};
use nextmail_oneshot::Failure;

use crate::compile;

const SOURCE: &str = "morercpthosts";

pub fn run() -> Result<u8, Failure> {
    let directory = nextmail_oneshot::root().join(layout::CONTROL);
    let mut control = Control::at(&directory);
    let domains = DomainList::read(&mut control, SOURCE);
    control.finish()?;
    let domains = domains.ok_or_else(|| compile::missing(&directory.join(SOURCE)))?;
    compile::replace(&directory, "morercpthosts.cdb", |table| {
        domains.into_sorted().iter().try_for_each(|domain| table.add(domain, b""))
    })
}
