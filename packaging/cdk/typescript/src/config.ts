import { spawnSync } from "node:child_process";
import * as path from "node:path";
import { Annotations, AssetStaging, Aws, FileAssetPackaging, Stack, Token } from "aws-cdk-lib";
import { PolicyStatement } from "aws-cdk-lib/aws-iam";
import { Construct } from "constructs";
import { STACK_TAG } from "./policy";

/** A config that is uploaded under a name of this construct's own, as all stacks share one bucket of assets. */
export class ConfigAsset extends Construct {
  public readonly url: string;
  private readonly staged: AssetStaging;
  private readonly everyVersion: string;

  constructor(
    scope: Construct,
    id: string,
    private readonly file: string,
  ) {
    super(scope, id);
    const stack = Stack.of(this);
    if (Token.isUnresolved(stack.account) || Token.isUnresolved(stack.region)) {
      throw new Error(`${stack.node.path}: give the stack an \`env\`: a config's policy names its account and region`);
    }

    this.staged = new AssetStaging(this, "Staged", { sourcePath: path.resolve(file) });
    const location = stack.synthesizer.addFileAsset({
      fileName: this.staged.relativeStagedPath(stack),
      packaging: FileAssetPackaging.FILE,
      sourceHash: `${topStack(stack).stackName}-${this.node.addr.slice(-8)}-${this.staged.assetHash}`,
    });
    this.url = location.s3ObjectUrl;
    this.everyVersion = `${location.bucketName}/${location.objectKey.replace(this.staged.assetHash, "*")}`;
  }

  /** Returns what an instance needs in order to read this config and to run it. */
  public statements(policyFlags: string[]): PolicyStatement[] {
    // In an update or a rollback, an older launch template boots its own config under today's role.
    const readTheConfig = new PolicyStatement({
      sid: "ReadTheConfig",
      actions: ["s3:GetObject"],
      resources: [`arn:${Aws.PARTITION}:s3:::${this.everyVersion}`],
    });
    return [...this.printedStatements(policyFlags), readTheConfig];
  }

  private printedStatements(policyFlags: string[]): PolicyStatement[] {
    const stack = Stack.of(this);
    // The staged copy stands alone, as it will in S3, so a relative `include` fails here and not at boot.
    const staged = this.staged.absoluteStagedPath;
    const scope = ["--account", stack.account, "--region", stack.region, "--group-tag", `${STACK_TAG}=${Aws.STACK_ID}`];
    const result = spawnSync("bootstrap-agent", ["policy", staged, ...scope, ...policyFlags], { encoding: "utf8" });
    if (result.error) {
      throw new Error(`no policy for ${this.file}: install bootstrap-agent on the PATH (${result.error.message})`);
    }
    if (result.status !== 0) {
      throw new Error(`no policy for ${this.file}:\n${result.stderr.replaceAll(staged, this.file)}`);
    }

    for (const note of result.stderr.split("\n")) {
      // The note on --source does not apply, as the config's own address is granted beside these statements.
      if (note && !note.includes("--source")) {
        Annotations.of(this).addInfo(note);
      }
    }
    const printed: unknown[] = JSON.parse(result.stdout).Statement;
    return printed.map((statement) => PolicyStatement.fromJson(statement));
  }
}

/** A nested stack's own name is not known at synthesis. */
function topStack(stack: Stack): Stack {
  return stack.nestedStackParent ? topStack(stack.nestedStackParent) : stack;
}
