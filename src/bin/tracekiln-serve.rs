//! The server. It works on artifacts with no Rust types, and so lives inside the library.

fn main() -> std::process::ExitCode {
    tracekiln::__private::serve()
}
