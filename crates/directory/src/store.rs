//! The embedded directory. It fetches facts; the rules are the resolver's.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nextmail_control::layout;
use nextmail_mail::Quota;
use nextmail_system::Ids;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row, params};
use rusqlite_migration::{M, Migrations};
use serde::{Deserialize, Serialize};

const FILE: &str = "directory.sqlite";
const MIGRATIONS: &[M<'_>] = &[M::up(include_str!("001-domains-and-accounts.sql"))];

pub struct Store(Connection);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Domain {
    pub name: String,
    pub owner: Ids,
    pub home: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub domain: String,
    pub name: String,
    pub home: String,
    pub quota: Quota,
    pub has_password: bool,
}

macro_rules! select {
    (domains $rest:literal) => {
        concat!("SELECT name, uid, gid, home FROM domains ", $rest)
    };
    (accounts $rest:literal) => {
        concat!(
            "SELECT domain, name, home, quota_bytes, quota_messages, password_hash NOT NULL FROM accounts ",
            $rest
        )
    };
}

impl Store {
    pub fn create() -> Result<Self> {
        Self::open_with(OpenFlags::SQLITE_OPEN_CREATE)
    }

    /// A missing file is an error, not an empty directory in which nobody exists.
    pub fn open() -> Result<Self> {
        Self::open_with(OpenFlags::empty())
    }

    fn open_with(flags: OpenFlags) -> Result<Self> {
        let path = Path::new(layout::DIRECTORY).join(FILE);
        let open = || -> Result<Self> {
            let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
            let mut connection = Connection::open_with_flags(&path, flags)?;
            connection.busy_timeout(Duration::from_secs(10))?;
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; \
                 PRAGMA temp_store = MEMORY; PRAGMA secure_delete = FAST",
            )?;
            let migrations = Migrations::from_slice(MIGRATIONS);
            let pending = migrations.pending_migrations(&connection)?;
            anyhow::ensure!(pending >= 0, "it is from a later release");
            anyhow::ensure!(
                flags.contains(OpenFlags::SQLITE_OPEN_CREATE) || pending < MIGRATIONS.len() as i32,
                "it is empty; restore it from a backup"
            );
            if pending > 0 {
                migrations.to_latest(&mut connection)?;
            }
            Ok(Self(connection))
        };
        open().with_context(|| format!("cannot open {}", path.display()))
    }

    /// Lookups inside `read` see one state, and share one lock on the file.
    pub fn snapshot<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        self.0.prepare_cached("BEGIN")?.execute([])?;
        let result = read();
        if !self.0.is_autocommit() {
            self.0.prepare_cached("ROLLBACK")?.execute([])?;
        }
        result
    }

    pub fn domain(&self, name: &str) -> Result<Option<Domain>> {
        Ok(self.0.prepare_cached(select!(domains "WHERE name = ?"))?.query_row([name], domain).optional()?)
    }

    pub fn domains(&self) -> Result<Vec<Domain>> {
        self.all(select!(domains "ORDER BY name"), [], domain)
    }

    pub fn account(&self, domain: &str, name: &str) -> Result<Option<Account>> {
        let mut query = self.0.prepare_cached(select!(accounts "WHERE domain = ? AND name = ?"))?;
        Ok(query.query_row([domain, name], account).optional()?)
    }

    pub fn accounts(&self, domain: Option<&str>) -> Result<Vec<Account>> {
        match domain {
            Some(domain) => self.all(select!(accounts "WHERE domain = ? ORDER BY name"), [domain], account),
            None => self.all(select!(accounts "ORDER BY domain, name"), [], account),
        }
    }

    /// With its postmaster, so that it is never without one. False if it exists.
    pub fn add_domain(&self, Domain { name, owner, home }: &Domain, postmaster: &Account) -> Result<bool> {
        let transaction = self.0.unchecked_transaction()?;
        let values = params![name, owner.uid, owner.gid, home];
        let is_new = self.change("INSERT INTO domains VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", values)?;
        self.add_account(postmaster, None)?;
        transaction.commit()?;
        Ok(is_new)
    }

    /// False if it exists, unless it has no password yet and is now given one.
    pub fn add_account(&self, account: &Account, password_hash: Option<&str>) -> Result<bool> {
        let Account { domain, name, home, quota, .. } = account;
        self.change(
            "INSERT INTO accounts VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE \
             SET password_hash = ?3, quota_bytes = ?5, quota_messages = ?6 WHERE password_hash IS NULL AND ?3 NOT NULL",
            params![domain, name, password_hash, home, quota.bytes.cast_signed(), quota.messages.cast_signed()],
        )
    }

    pub fn set_password(&self, account: &Account, hash: &str) -> Result<bool> {
        self.change(
            "UPDATE accounts SET password_hash = ? WHERE domain = ? AND name = ?",
            [hash, &account.domain, &account.name],
        )
    }

    pub fn set_quota(&self, account: &Account, quota: Quota) -> Result<bool> {
        self.change(
            "UPDATE accounts SET quota_bytes = ?, quota_messages = ? WHERE domain = ? AND name = ?",
            params![quota.bytes.cast_signed(), quota.messages.cast_signed(), account.domain, account.name],
        )
    }

    pub fn remove_account(&self, account: &Account) -> Result<bool> {
        self.change("DELETE FROM accounts WHERE domain = ? AND name = ?", [&account.domain, &account.name])
    }

    /// With all its accounts.
    pub fn remove_domain(&self, name: &str) -> Result<bool> {
        self.change("DELETE FROM domains WHERE name = ?", [name])
    }

    fn change(&self, statement: &str, values: impl Params) -> Result<bool> {
        Ok(self.0.execute(statement, values)? > 0)
    }

    fn all<T>(
        &self,
        query: &str,
        values: impl Params,
        read: fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        Ok(self.0.prepare(query)?.query_map(values, read)?.collect::<Result<_, _>>()?)
    }
}

fn domain(row: &Row<'_>) -> rusqlite::Result<Domain> {
    Ok(Domain { name: row.get(0)?, owner: Ids { uid: row.get(1)?, gid: row.get(2)? }, home: row.get(3)? })
}

fn account(row: &Row<'_>) -> rusqlite::Result<Account> {
    let quota = Quota {
        bytes: row.get::<_, i64>(3)?.cast_unsigned(),
        messages: row.get::<_, i64>(4)?.cast_unsigned(),
    };
    Ok(Account {
        domain: row.get(0)?,
        name: row.get(1)?,
        home: row.get(2)?,
        quota,
        has_password: row.get(5)?,
    })
}
