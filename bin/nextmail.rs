//! nextmail: set up, run and look after an installation. `nextmail --help` lists the commands.
//! Runs as: the admin. As root, it becomes the owner of each store before it opens it.
//! Exits:   0 done; 1 failed, with the cause on standard error; 2 bad usage.

fn main() -> std::process::ExitCode {
    nextmail_admin::main()
}
