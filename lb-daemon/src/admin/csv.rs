//! `/stats;csv`, in HAProxy's columns. Those with no meaning here are empty.

use std::net::SocketAddr;

use super::NodeSets;
use lb_core::diagnostic::printable;
use lb_core::model::{BackendState, CheckKind};
use lb_core::status::{BackendStatus, ServiceStatus, Status};

const COLUMNS: &str = "pxname,svname,qcur,qmax,scur,smax,slim,stot,bin,bout,dreq,dresp,ereq,econ,eresp,wretr,wredis,\
    status,weight,act,bck,chkfail,chkdown,lastchg,downtime,qlimit,pid,iid,sid,throttle,lbtot,tracked,type,rate,\
    rate_lim,rate_max,check_status,check_code,check_duration,hrsp_1xx,hrsp_2xx,hrsp_3xx,hrsp_4xx,hrsp_5xx,hrsp_other,\
    hanafail,req_rate,req_rate_max,req_tot,cli_abrt,srv_abrt,comp_in,comp_out,comp_byp,comp_rsp,lastsess,last_chk,\
    last_agt,qtime,ctime,rtime,ttime,agent_status,agent_code,agent_duration,check_desc,agent_desc,check_rise,\
    check_fall,check_health,agent_rise,agent_fall,agent_health,addr,cookie,mode,algo,conn_rate,conn_rate_max,conn_tot,\
    intercepted,dcon,dses,wrew,connect,reuse,cache_lookups,cache_hits,srv_icur,src_ilim,qtime_max,ctime_max,rtime_max,\
    ttime_max,eint,idle_conn_cur,safe_conn_cur,used_conn_cur,need_conn_est,uweight";

#[derive(Clone, Default)]
struct Row(Vec<(&'static str, String)>);

impl Row {
    fn with(mut self, column: &'static str, value: impl ToString) -> Self {
        debug_assert!(COLUMNS.split(',').any(|known| known == column), "{column} is not a column");
        self.0.push((column, value.to_string()));
        self
    }

    fn maybe(self, column: &'static str, value: Option<impl ToString>) -> Self {
        self.with(column, value.map(|value| value.to_string()).unwrap_or_default())
    }

    /// The columns that add up, over some backends.
    fn traffic(self, backends: &[BackendStatus]) -> Self {
        let sum = |field: fn(&BackendStatus) -> u64| backends.iter().map(field).sum::<u64>();
        self.with("scur", sum(|backend| backend.flows))
            .with("stot", sum(|backend| backend.connections))
            .with("bin", sum(|backend| backend.bytes_in))
            .with("bout", sum(|backend| backend.bytes_out))
    }

    fn write(&self, out: &mut String) {
        for column in COLUMNS.split(',') {
            if let Some((_, value)) = self.0.iter().find(|(name, _)| *name == column) {
                out.push_str(&cell(value));
            }
            out.push(',');
        }
        out.push('\n');
    }
}

fn cell(text: &str) -> String {
    // A spreadsheet would run these as formulas.
    let guard = if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    let text = format!("{guard}{}", printable(text));
    if text.contains([',', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

pub fn render(status: &Status) -> String {
    let mut out = format!("# {COLUMNS},\n");
    let sets = NodeSets::of(status);
    for (index, service) in status.services.iter().enumerate() {
        let common = Row::default()
            .with("pxname", &service.name)
            .with("pid", 1)
            .with("iid", index + 1)
            .with("mode", "tcp");
        let whole = common.clone().with("sid", 0).traffic(&service.backends);
        let frontend =
            whole.clone().with("svname", "FRONTEND").with("type", 0).with("status", "OPEN");
        if sets.users(service).is_none() {
            frontend.with("dreq", service.denied).with("dcon", service.denied).write(&mut out);
        }
        for (index, backend) in
            service.backends.iter().enumerate().filter(|(_, backend)| !backend.vacant)
        {
            server(common.clone().with("sid", index + 1), service, backend).write(&mut out);
        }
        pool(whole, service, &sets.serving(service).backends).write(&mut out);
    }
    out
}

fn server(row: Row, service: &ServiceStatus, backend: &BackendStatus) -> Row {
    let status = match backend.state {
        BackendState::Up if service.check == CheckKind::None => "no check",
        BackendState::Up => "UP",
        BackendState::Down | BackendState::Unknown => "DOWN",
        BackendState::Draining => "DRAIN",
        BackendState::Disabled => "MAINT",
    };
    let port = backend.port.or(service.port.parse().ok()).unwrap_or(0);
    let checks = &backend.checks;
    row.with("svname", &backend.name)
        .with("type", 2)
        .traffic(std::slice::from_ref(backend))
        .with("qcur", 0)
        .with("qmax", 0)
        .maybe("slim", backend.maxconn)
        .with("wredis", backend.redispatches)
        .with("status", status)
        .with(
            "weight",
            if backend.effective_weight > 0 { backend.effective_weight } else { backend.weight },
        )
        .with("uweight", backend.weight)
        .with("act", u8::from(!backend.backup))
        .with("bck", u8::from(backend.backup))
        .with("chkfail", checks.failures)
        .with("chkdown", checks.downs)
        .with("lastchg", backend.state_seconds)
        .with("downtime", checks.downtime_seconds)
        .with("lbtot", backend.connections)
        .with(
            "check_status",
            if backend.state == BackendState::Unknown { "INI" } else { &checks.code },
        )
        .maybe("check_code", checks.http_status)
        .maybe("check_duration", checks.duration_ms)
        // Scripts split on commas without minding quotes.
        .with("last_chk", backend.reason.replace(',', ";"))
        .maybe("addr", backend.address.map(|address| SocketAddr::new(address, port)))
}

/// `usable` are the service's backends or its node set's, whose traffic only the set's rows count.
fn pool(row: Row, service: &ServiceStatus, usable: &[BackendStatus]) -> Row {
    let up = |backup| {
        usable.iter().filter(|b| b.state == BackendState::Up && b.backup == backup).count()
    };
    let sum = |field: fn(&BackendStatus) -> u64| service.backends.iter().map(field).sum::<u64>();
    row.with("svname", "BACKEND")
        .with("type", 1)
        .with("qcur", 0)
        .with("qmax", 0)
        .with("econ", service.refused)
        .with("wredis", sum(|backend| backend.redispatches))
        .with("status", if service.up > 0 { "UP" } else { "DOWN" })
        .with("weight", usable.iter().map(|it| u64::from(it.effective_weight)).sum::<u64>())
        .with("act", up(false))
        .with("bck", up(true))
        .with("lbtot", sum(|backend| backend.connections))
        .with("algo", service.balance)
}
