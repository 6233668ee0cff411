//! Landlock: which files a program may open, and whether it may use TCP.

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};

use super::Sandbox;

const RULES: ABI = ABI::V6;

/// The first version forbids every move between directories, which a Maildir cannot do without.
pub fn is_supported() -> bool {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Refer).is_ok()
}

pub fn restrict(sandbox: &Sandbox<'_>) -> Result<(), RulesetError> {
    if !is_supported() {
        return Ok(());
    }
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let write = read
        | AccessFs::WriteFile
        | AccessFs::Truncate
        | AccessFs::MakeReg
        | AccessFs::MakeDir
        | AccessFs::RemoveFile
        | AccessFs::RemoveDir
        | AccessFs::Refer;
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(RULES))?;
    if !sandbox.network {
        // seccomp refuses new sockets, but an inherited one could be disconnected and used to dial out.
        ruleset = ruleset.handle_access(AccessNet::from_all(RULES))?;
    }
    ruleset
        .scope(Scope::from_all(RULES))?
        .create()?
        .add_rules(path_beneath_rules(sandbox.read, read))?
        .add_rules(path_beneath_rules(sandbox.write, write))?
        .restrict_self()?;
    Ok(())
}
