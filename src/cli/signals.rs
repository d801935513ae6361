//! Ctrl-C, SIGTERM and a terminal that hangs up.

use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::Exit;

/// The first signal cancels the token, which asks the run to clean up. A second ends the process, and leaves
/// that to the next run; so does the first, until `working` says that there is anything to clean up.
pub fn watch(working: CancellationToken) -> std::io::Result<CancellationToken> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()]
        .into_iter()
        .chain((!ignores_hangup()).then(SignalKind::hangup));
    let mut signals = kinds.map(signal).collect::<std::io::Result<Vec<_>>>()?;
    let interrupt = CancellationToken::new();
    let token = interrupt.clone();
    tokio::spawn(async move {
        loop {
            select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
            if interrupt.is_cancelled() || !working.is_cancelled() {
                std::process::exit(Exit::Interrupted as i32);
            }
            interrupt.cancel();
        }
    });
    Ok(token)
}

/// As under `nohup`, whose user wants the run to go on.
fn ignores_hangup() -> bool {
    // SAFETY: `sigaction` is plain data, valid when zeroed; with no new action the call only fills it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
