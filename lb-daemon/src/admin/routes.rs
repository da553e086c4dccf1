//! Sends each request to what answers it.

use std::sync::PoisonError;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;

use super::access::{self, Client};
use super::reply::{self, Rejection, Response, TEXT};
use super::{Role, Shared, api, csv, metrics};

pub async fn answer(
    shared: &Shared,
    client: Client,
    role: Role,
    request: Request<Incoming>,
) -> Response {
    let outcome = match role {
        Role::Http => route(shared, client, request).await,
        Role::Monitor(port) => monitor(shared, port, &request).await,
    };
    outcome.unwrap_or_else(Rejection::into_response)
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// HAProxy's `option httpchk` asks with OPTIONS unless told otherwise.
fn require_check_method(method: &Method) -> Result<(), Rejection> {
    match *method {
        Method::GET | Method::HEAD | Method::OPTIONS => Ok(()),
        _ => Err(Rejection::wrong_method("GET, HEAD, OPTIONS")),
    }
}

fn verdict(healthy: bool, text: &str) -> Response {
    let status = if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    reply::with_status(status, TEXT, format!("{text}\n"))
}

async fn monitor(
    shared: &Shared,
    port: u16,
    request: &Request<Incoming>,
) -> Result<Response, Rejection> {
    require_check_method(request.method())?;
    let path = decode(request.uri().path());
    let unknown = || {
        Rejection::not_found(
            "this port answers /check_NAME for each service whose monitor_port it is",
        )
    };
    let name = path.strip_prefix("/check_").ok_or_else(unknown)?;
    let status = shared.recent_status().await?;
    let service = status
        .services
        .iter()
        .find(|service| service.name == name && service.monitor_port == Some(port));
    let healthy =
        service.map(|service| service.up >= service.min_backends.max(1)).ok_or_else(unknown)?;
    Ok(verdict(healthy, if healthy { "ok" } else { "too few backends are up" }))
}

async fn route(
    shared: &Shared,
    client: Client,
    request: Request<Incoming>,
) -> Result<Response, Rejection> {
    let path = request.uri().path().to_owned();
    // Open to any name, since probes use all sorts and it tells next to nothing.
    if path == "/healthz" {
        require_check_method(request.method())?;
        let attached = shared
            .recent_status()
            .await?
            .interfaces
            .iter()
            .all(|interface| interface.xdp != "detached");
        return Ok(verdict(
            attached,
            if attached { "ok" } else { "the program is not attached to every interface" },
        ));
    }
    let http = shared.http.read().unwrap_or_else(PoisonError::into_inner).clone();
    let access = access::decide(client, http.as_ref(), request.headers())?;
    if let Some(rest) = path.strip_prefix("/api/v1/") {
        let segments: Vec<_> = rest.split('/').map(decode).collect();
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();
        return api::Call { shared, client, access }.answer(&segments, request).await;
    }

    // HAProxy takes options after the path or the query, as in `/stats?stats;csv;norefresh`.
    let target = decode(request.uri().path_and_query().map_or("", |target| target.as_str()));
    let mut parts = target.split([';', '?', '&']);
    let response = match parts.next().unwrap_or_default().trim_end_matches('/') {
        "" | "/stats" if parts.any(|option| option == "csv") => {
            reply::ok(TEXT, csv::render(&*shared.recent_status().await?))
        }
        "" | "/stats" => reply::ok("text/html; charset=utf-8", include_str!("page/index.html")),
        "/stats/page.css" => reply::ok("text/css; charset=utf-8", include_str!("page/page.css")),
        "/stats/page.js" => {
            reply::ok("text/javascript; charset=utf-8", include_str!("page/page.js"))
        }
        "/metrics" => {
            reply::ok(metrics::CONTENT_TYPE, metrics::render(&*shared.recent_status().await?))
        }
        _ => {
            return Err(Rejection::not_found(
                "no such path; try /stats, /metrics, /healthz or /api/v1/openapi.json",
            ));
        }
    };
    match *request.method() {
        Method::GET | Method::HEAD => Ok(response),
        _ => Err(Rejection::wrong_method("GET, HEAD")),
    }
}
