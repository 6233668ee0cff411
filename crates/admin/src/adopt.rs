//! `nextmail adopt`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nextmail_adopt::handover::{self, Adoption, Turn};
use nextmail_adopt::{accounts, services};
use nextmail_system::Ids;

use crate::check::Findings;
use crate::site::Site;

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Options {
    /// Print what it would do and who would notice, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Put qmail back, with the mail that is now in the queue
    #[arg(long)]
    revert: bool,
    /// Delete qmail's programs and queue directories, which ends the option to revert
    #[arg(long)]
    commit: bool,
}

pub fn run(root: &Path, options: &Options) -> Result<()> {
    ensure!(Ids::current().is_root(), "this needs root");
    std::env::set_current_dir(root)
        .with_context(|| format!("no qmail site at {} (give --root)", root.display()))?;
    let turn = (!options.dry_run).then(Turn::take).transpose()?;
    match &turn {
        Some(turn) if options.revert => return handover::revert(turn),
        Some(turn) if options.commit => return handover::commit(turn),
        _ => {}
    }
    let site = Site { root: std::env::current_dir()?, accounts: accounts::find()? };
    site.check_reachable()?;
    let services = services::find(&site.accounts);
    let adoption = Adoption::plan(site.accounts, &services)?;
    println!("Found the site at {}.", site.root.display());
    services.iter().for_each(|service| println!("  {} is run by {service}", service.kind.program()));
    print!("{}", adoption.describe()?);

    let findings = Findings::of_configuration(&site.accounts, &services)?.for_adoption();
    findings.print();
    ensure!(findings.broken.is_empty(), "nothing was changed: mend the faults first");
    turn.map_or(Ok(()), |turn| adoption.run(&turn))
}
