//! A run script's `softlimit -m` was sized for programs without threads. Our daemons reserve far more
//! address space than they use, so they are freed of it, and the site's own programs get it back.

use std::{fmt, io};

use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

const RESOURCES: [Resource; 2] = [Resource::RLIMIT_AS, Resource::RLIMIT_DATA];

/// The soft limit that each resource had; empty if they were never lifted.
pub struct SiteLimits(Vec<rlim_t>);

impl SiteLimits {
    /// Carries them to the programs that start the site's.
    pub const VARIABLE: &str = "NEXTMAIL_MEMORY_LIMITS";

    /// Raises this process's soft limits to the hard ones.
    pub fn lift() -> io::Result<Self> {
        let lift = |resource| {
            let (soft, hard) = getrlimit(resource)?;
            setrlimit(resource, hard, hard).map(|()| soft)
        };
        Ok(Self(RESOURCES.into_iter().map(lift).collect::<Result<_, _>>()?))
    }

    pub fn inherited() -> Self {
        let listed = std::env::var(Self::VARIABLE).unwrap_or_default();
        Self(listed.split(',').map_while(|limit| limit.parse().ok()).collect())
    }

    /// Only ever lowers a limit. It makes system calls and nothing else, so it may follow a fork.
    pub fn apply(&self) -> io::Result<()> {
        for (resource, &limit) in RESOURCES.into_iter().zip(&self.0) {
            let (soft, hard) = getrlimit(resource)?;
            setrlimit(resource, soft.min(limit), hard)?;
        }
        Ok(())
    }
}

impl fmt::Display for SiteLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(ToString::to_string).collect::<Vec<_>>().join(","))
    }
}
