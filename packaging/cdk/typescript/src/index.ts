import { Aws, Duration } from "aws-cdk-lib";
import { AutoScalingGroup, CfnAutoScalingGroup } from "aws-cdk-lib/aws-autoscaling";
import { Policy } from "aws-cdk-lib/aws-iam";
import { Construct } from "constructs";
import { ConfigAsset } from "./config";
import { addHook, keepInstancesInService, rollByDefault, waitForSignals } from "./group";
import { evidenceStatement, statementsWithoutConfig } from "./policy";
import { checkOneLaunchTemplate, runFirst, runLast, shellLine } from "./userdata";

const STAGES = ["observe", "enforce", "hook"] as const;

export interface BootstrapProps {
  readonly group: AutoScalingGroup;

  /**
   * "observe" only reports. "enforce" tells the stack, and removes an instance whose boot failed.
   * "hook" also holds each instance back until its verdict. On a group that exists, move one stage at each deployment.
   */
  readonly stage: (typeof STAGES)[number];

  /** Where each instance leaves its report, for `bootstrap-agent fleet`: s3://BUCKET/PREFIX/. */
  readonly evidence?: string;

  /** More arguments for `bootstrap-agent run`, one word to an item, such as ["--ready", "nginx.service"]. */
  readonly flags?: string[];

  /**
   * How long the stack waits for a signal. Keep it above the instance's start plus the agent's deadline.
   * @default Duration.minutes(40)
   */
  readonly timeout?: Duration;

  /**
   * The path of a config to run. Synthesis then calls `bootstrap-agent policy`, which must be on the PATH.
   * @default - The agent judges the userdata that the group has.
   */
  readonly config?: string;

  /** More arguments for `bootstrap-agent policy`, with a config. */
  readonly policyFlags?: string[];
}

/** Adds bootstrap-agent to a group: its line in the userdata, its policy, the stack's waits and the launch hook. */
export class Bootstrap extends Construct {
  public readonly policy: Policy;

  constructor(scope: Construct, id: string, props: BootstrapProps) {
    super(scope, id);
    checkProps(props);
    const group = props.group;
    const resource = group.node.defaultChild as CfnAutoScalingGroup;
    checkOneLaunchTemplate(resource);

    this.policy = new Policy(this, "Policy", { roles: [group.role] });
    // The first instances need the policy, so nothing in it may refer to the group.
    resource.node.addDependency(this.policy);
    if (props.evidence) {
      this.policy.addStatements(evidenceStatement(props.evidence));
    }

    const flags = runFlags(props);
    if (props.config) {
      const config = new ConfigAsset(this, "Config", props.config);
      this.policy.addStatements(...config.statements(props.policyFlags ?? []));
      const names = `--stack ${Aws.STACK_NAME} --resource ${resource.logicalId}`;
      const command = `${shellLine(["bootstrap-agent", "run", config.url, ...flags])} ${names}`;
      if (props.stage === "observe") {
        // The script keeps its exit code and its EXIT trap, which is where the CDK puts cfn-signal.
        runLast(this, group, `code=$?; ${command} || true; exit "$code"`);
      } else {
        runLast(this, group, `exec ${command}`);
        // "observe" awaits no signals, so there this would replace every instance before the first had booted.
        rollByDefault(resource);
      }
    } else {
      this.policy.addStatements(...statementsWithoutConfig());
      runFirst(this, group, shellLine(["bootstrap-agent", "run", "--after-cloud-init", ...flags]));
    }

    keepInstancesInService(group, resource);
    if (props.stage !== "observe") {
      waitForSignals(resource, props.timeout ?? Duration.minutes(40));
    }
    if (props.stage === "hook") {
      addHook(resource);
    }
  }
}

function checkProps(props: BootstrapProps): void {
  if (!STAGES.includes(props.stage)) {
    throw new Error(`stage: it must be observe, enforce or hook, not ${props.stage}`);
  }
  if (props.flags?.some((flag) => /^--(report-only|evidence)/.test(flag))) {
    throw new Error("flags: set stage in place of --report-only, and evidence in place of --evidence");
  }
  if (props.timeout && props.timeout.toSeconds() > 3600) {
    throw new Error("timeout: a rolling update waits for an hour at most");
  }
}

function runFlags(props: BootstrapProps): string[] {
  const flags = [];
  if (props.stage === "observe") {
    flags.push("--report-only");
  }
  if (props.evidence) {
    flags.push("--evidence", props.evidence);
  }
  return [...flags, ...(props.flags ?? [])];
}
