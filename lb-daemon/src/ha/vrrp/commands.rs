//! The operator's `track` and `notify` commands.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::MissedTickBehavior;
use tracing::{info, warn};

use lb_core::model::Track;

const NOTIFY_TIMEOUT: Duration = Duration::from_secs(30);

/// `None` until the command has run once.
pub type Verdict = Option<Result<(), String>>;

#[derive(Debug, PartialEq)]
pub struct Effect {
    pub priority: u8,
    pub fault: Option<String>,
    /// A command has yet to give its first result.
    pub pending: bool,
}

/// As keepalived: a positive weight is added while the command passes, a negative one while it fails.
pub fn effect(priority: u8, verdicts: impl Iterator<Item = (i16, Verdict)>) -> Effect {
    let (mut sum, mut fault, mut pending) = (i32::from(priority), None, false);
    for (weight, verdict) in verdicts {
        pending |= verdict.is_none();
        match verdict.unwrap_or(Ok(())) {
            Err(reason) if weight == 0 => fault = Some(reason),
            Err(_) => sum += i32::from(weight.min(0)),
            Ok(()) => sum += i32::from(weight.max(0)),
        }
    }
    Effect {
        priority: if priority == u8::MAX { priority } else { sum.clamp(1, 254) as u8 },
        fault,
        pending,
    }
}

/// Runs a group's tracked commands until it is dropped.
pub struct Trackers {
    pub tracks: Vec<Track>,
    verdicts: Vec<watch::Receiver<Verdict>>,
    _tasks: JoinSet<()>,
}

impl Trackers {
    pub fn start(tracks: &[Track], changed: &Arc<Notify>) -> Self {
        let (mut verdicts, mut tasks) = (Vec::new(), JoinSet::new());
        for track in tracks {
            let (verdict, receiver) = watch::channel(None);
            tasks.spawn(follow(track.clone(), verdict, changed.clone()));
            verdicts.push(receiver);
        }
        Self { tracks: tracks.into(), verdicts, _tasks: tasks }
    }

    pub fn effect(&self, priority: u8) -> Effect {
        let verdicts = self.verdicts.iter().map(|verdict| verdict.borrow().clone());
        effect(priority, self.tracks.iter().map(|track| track.weight).zip(verdicts))
    }
}

async fn follow(track: Track, verdict: watch::Sender<Verdict>, changed: Arc<Notify>) {
    let mut ticks = tokio::time::interval(track.interval.max(Duration::from_millis(10)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let name = track.command.first().cloned().unwrap_or_default();
    let (mut passing, mut streak) = (None, 0);
    loop {
        ticks.tick().await;
        let result = run(track.command.clone(), track.timeout).await;
        let result = result.map_err(|reason| format!("tracked command {name} {reason}"));
        streak = if passing == Some(result.is_ok()) { 0 } else { streak + 1 };
        if passing.is_none()
            || streak >= if result.is_ok() { track.rise } else { track.fall }.max(1)
        {
            match &result {
                Ok(()) => info!("tracked command {name} passes"),
                Err(reason) => warn!("{reason}"),
            }
            (passing, streak) = (Some(result.is_ok()), 0);
            verdict.send_replace(Some(result));
            changed.notify_one();
        }
    }
}

/// Runs `notify` commands one at a time, in order.
pub struct Notifier {
    queue: mpsc::Sender<Vec<String>>,
    task: JoinHandle<()>,
}

impl Notifier {
    pub fn start() -> Self {
        let (queue, mut commands) = mpsc::channel::<Vec<String>>(64);
        let task = tokio::spawn(async move {
            while let Some(command) = commands.recv().await {
                let name = command[0].clone();
                if let Err(reason) = run(command, NOTIFY_TIMEOUT).await {
                    warn!("notify command {name} {reason}");
                }
            }
        });
        Self { queue, task }
    }

    /// Appends the arguments that keepalived gives its `notify` script.
    pub fn notify(&self, command: &[String], id: u8, state: &str, priority: u8) {
        let arguments =
            ["INSTANCE".into(), id.to_string(), state.to_uppercase(), priority.to_string()];
        if !command.is_empty() && self.queue.try_send([command, &arguments].concat()).is_err() {
            warn!("notify command {} is too far behind to be told of {state}", command[0]);
        }
    }

    pub async fn finish(self) {
        drop(self.queue);
        let _ = self.task.await;
    }
}

/// Kills a command and its children if it is dropped before it has exited.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(id) = self.0.id() {
            let _ = killpg(Pid::from_raw(id as i32), Signal::SIGKILL);
        }
    }
}

async fn run(command: Vec<String>, timeout: Duration) -> Result<(), String> {
    let attempt = async {
        // Starting a program waits for the disk, which must not hold up this thread.
        let spawn = tokio::task::spawn_blocking(move || {
            let (program, arguments) =
                command.split_first().ok_or(std::io::ErrorKind::InvalidInput)?;
            let mut command = Command::new(program);
            command.args(arguments).env_remove("NOTIFY_SOCKET").process_group(0);
            command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().map(Running)
        });
        spawn.await??.0.wait().await
    };
    match tokio::time::timeout(timeout, attempt).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!("failed ({status})")),
        Ok(Err(error)) => Err(format!("cannot be run: {error}")),
        Err(_) => Err(format!("took longer than {timeout:?}")),
    }
}
