//! Which tool a file belongs to.

use crate::import::among;
use crate::import::cluster::METALLB_KINDS;
use crate::values::Problem;

pub const DUMP_HEADING: &str = "# configuration file ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Haproxy,
    Keepalived,
    Nginx,
    /// What `nginx -T` prints.
    NginxDump,
    Ipvsadm,
    RoutedLb,
    InstallConfig,
    /// Objects that may hold the others, such as a ConfigMap.
    Kubernetes,
    /// Such a file once it is unpacked, if it has pools or objects that go with them.
    ClusterObjects,
    /// The `config` of MetalLB's old ConfigMap.
    MetallbConfig,
    Fairlead,
    Empty,
    /// It may still be part of another file, by `include`.
    Unknown,
}

impl Format {
    pub fn of(text: &str) -> Self {
        let mut signs = Signs::default();
        for line in text.lines() {
            signs.dump |= line.starts_with(DUMP_HEADING) && line.trim_end().ends_with(':');
            let line = line.trim();
            if !line.is_empty() && !line.starts_with(['#', '!']) {
                signs.read(line);
            }
        }
        let candidates = [
            (signs.config_map || signs.metallb, Self::Kubernetes),
            (signs.address_pools, Self::MetallbConfig),
            (signs.dump && signs.semicolons, Self::NginxDump),
            (signs.base_domain, Self::InstallConfig),
            (signs.role, Self::RoutedLb),
            // A ConfigMap whose `kind` is missing or misspelt.
            (signs.api_version && signs.data, Self::Kubernetes),
            (signs.api_version && signs.other_object, Self::Kubernetes),
            (signs.keepalived, Self::Keepalived),
            (signs.nginx_block && signs.semicolons, Self::Nginx),
            (signs.haproxy, Self::Haproxy),
            (signs.ipvsadm, Self::Ipvsadm),
            (signs.services && signs.vips || signs.kubernetes && signs.pools, Self::Fairlead),
            (signs.include && signs.semicolons, Self::Nginx),
            (signs.include, Self::Keepalived),
            (!signs.anything, Self::Empty),
        ];
        candidates.into_iter().find(|(found, _)| *found).map_or(Self::Unknown, |(_, format)| format)
    }

    /// Why such a file gives nothing by itself.
    pub fn problem(self) -> Option<Problem> {
        let (message, help) = match self {
            Self::Fairlead => {
                ("it is a Fairlead configuration already", "use `fairlead check -c FILE`")
            }
            Self::Empty => ("it is empty, or all comments", "check that this is the right file"),
            Self::Unknown | Self::Kubernetes | Self::NginxDump => (
                "it is of no kind that Fairlead knows",
                "give haproxy.cfg, keepalived.conf, nginx.conf, `ipvsadm -Sn`, routed-lb's `configs`, install-config.yaml, MetalLB's resources or kube-vip's ConfigMap",
            ),
            _ => return None,
        };
        Some(Problem::new(message, help))
    }
}

#[derive(Default)]
struct Signs {
    address_pools: bool,
    anything: bool,
    api_version: bool,
    base_domain: bool,
    config_map: bool,
    data: bool,
    dump: bool,
    haproxy: bool,
    include: bool,
    ipvsadm: bool,
    keepalived: bool,
    kubernetes: bool,
    metallb: bool,
    nginx_block: bool,
    other_object: bool,
    pools: bool,
    role: bool,
    semicolons: bool,
    services: bool,
    vips: bool,
}

impl Signs {
    fn read(&mut self, line: &str) {
        self.anything = true;
        let code = line.split('#').next().unwrap_or_default().trim_end();
        self.semicolons |= code.trim_end_matches(['}', ' ', '\t']).ends_with(';');
        // keepalived's lines for one host start with `@HOST`.
        let mut words = code
            .split(|c: char| c.is_whitespace() || c == '{')
            .filter(|word| !word.is_empty() && !word.starts_with('@'));
        match (words.next().unwrap_or_default(), words.next()) {
            ("vrrp_instance" | "global_defs" | "vrrp_script" | "vrrp_sync_group", _)
            | ("vrrp_track_process" | "virtual_server" | "virtual_server_group", _) => {
                self.keepalived = true;
            }
            ("stream" | "http" | "events" | "upstream" | "proxy_pass", _) | ("server", None) => {
                self.nginx_block = true;
            }
            ("server", _) => {
                self.nginx_block |= code.trim_start_matches("server").trim_start().starts_with('{')
            }
            ("global" | "defaults" | "frontend" | "backend" | "listen", _) => self.haproxy = true,
            ("resolvers" | "userlist" | "peers" | "mailers", Some(_)) => self.haproxy = true,
            ("-A" | "--add-service", _)
            | ("ipvsadm", Some(_))
            | ("Prot", Some("LocalAddress:Port")) => {
                self.ipvsadm = !code.contains(" -j ");
            }
            (word, Some(_)) if word.starts_with("include") => self.include |= !word.ends_with(':'),
            _ => {}
        }
        for (key, value) in code.split(['{', ',']).filter_map(|part| part.split_once(':')) {
            let bare = |text| str::trim_matches(text, [' ', '\t', '"', '\'', '}']);
            match bare(key.trim_start_matches('-')) {
                "kind" => {
                    self.config_map |= among(bare(value), "ConfigMap Secret");
                    self.metallb |= among(bare(value), METALLB_KINDS);
                    self.other_object |= among(bare(value), "List Namespace Service");
                }
                "apiVersion" => {
                    self.api_version = true;
                    self.metallb |= bare(value).starts_with("metallb.io/");
                }
                "address-pools" => self.address_pools = true,
                "kubernetes" => self.kubernetes = true,
                "pools" => self.pools = true,
                "data" => self.data = true,
                "baseDomain" => self.base_domain = true,
                "configs" | "backend_hosts" => self.role = true,
                "services" => self.services = true,
                "vips" => self.vips = true,
                _ => {}
            }
        }
    }
}

/// The mark on a line that was left for Jinja, Go templates or ERB to fill in.
pub fn template_mark(line: &str) -> Option<&'static str> {
    let code = line.split('#').next().filter(|code| !code.trim_start().starts_with('!'))?;
    // `docker inspect --format` takes a template of its own.
    if code.contains("inspect") || code.contains("--format") {
        return None;
    }
    let marks = [("{{", "}}"), ("{% ", "%}"), ("{%-", "%}"), ("<%", "%>")];
    let has = |(open, close): &(&str, &str)| {
        code.split_once(open).is_some_and(|(_, rest)| rest.contains(close))
    };
    code.contains(['{', '<']).then(|| marks.into_iter().find(has))?.map(|(open, _)| open.trim_end())
}
