//! Accepts connections until the process is told to stop, and then lets their requests finish.

use std::convert::Infallible;
use std::io::{self, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::{TcpListener, TcpStream};
use tokio_io_timeout::TimeoutWriter;

use super::routes::Server;
use crate::base::observe::say;
use crate::base::{Error, Result, error};

/// A connection that brings no request's headers for this long is closed. Proxies commonly keep an idle one for up to
/// 90 s, and would fail a request if the server closed it first.
const IDLE: Duration = Duration::from_secs(120);

/// How long to wait when the system has no room for another connection.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn listen(server: Arc<Server>) -> Result<()> {
    let address = server.options.listen;
    let failed = |cause| error!(Io, "cannot listen on {address}: {cause}");
    let mut stop = pin!(stop_requested().map_err(Error::other)?);
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    // Nobody need be reading this.
    let _ = writeln!(io::stdout(), "listening on http://{}", listener.local_addr().map_err(failed)?);

    let open = GracefulShutdown::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut stop => break,
        };
        match accepted {
            Ok((stream, _)) => serve_connection(server.clone(), stream, &open),
            Err(cause) => {
                say(format_args!("cannot accept a connection: {cause}"));
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
    drop(listener);
    say(format_args!("stopping, with {} requests still to answer", server.queue.places_taken()));
    let timeout = server.options.timeout();
    if tokio::time::timeout(timeout, open.shutdown()).await.is_err() {
        say(format_args!("closing the connections that are still open after {timeout:?}"));
    }
    Ok(())
}

fn serve_connection(server: Arc<Server>, stream: TcpStream, open: &GracefulShutdown) {
    // An answer is written whole, so nothing is gained by holding back its last packet. A failure costs only time.
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(server.options.timeout()));
    let service = service_fn(move |request| {
        let server = server.clone();
        async move { Ok::<_, Infallible>(server.respond(request).await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE);
    // An error here is the client's: it hung up, or sent what is not HTTP, which hyper has answered.
    tokio::spawn(open.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service)));
}

/// Ends at SIGTERM or Ctrl-C. From this call on, neither ends the process by itself.
#[cfg(unix)]
fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

/// Ends at Ctrl-C, or when the system shuts down.
#[cfg(windows)]
fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::windows::{ctrl_c, ctrl_shutdown};

    let (mut shutdown, mut interrupt) = (ctrl_shutdown()?, ctrl_c()?);
    Ok(async move {
        tokio::select! { _ = shutdown.recv() => {}, _ = interrupt.recv() => {} }
    })
}
