fn main() -> std::process::ExitCode {
    111.into()
}
