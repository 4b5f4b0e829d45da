AWSTemplateFormatVersion: "2010-09-09"
Description: A bucket for bootstrap-agent's evidence, with an expiry, a policy for its readers, and an alarm on failed launches.

Parameters:
  AlarmTopic:
    Type: String
    Description: The ARN of the SNS topic that hears of failed launches.

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      NotificationConfiguration:
        EventBridgeConfiguration: {EventBridgeEnabled: true}
      LifecycleConfiguration:
        Rules:
          - {Id: logs, Status: Enabled, Prefix: boot/i-, ExpirationInDays: 30}
          - {Id: lines, Status: Enabled, Prefix: boot/runs/, ExpirationInDays: 400}

  Reader:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub ${Bucket.Arn}
            Condition:
              StringLike: {"s3:prefix": boot/*}
          - Effect: Allow
            Action: s3:GetObject
            Resource: !Sub ${Bucket.Arn}/boot/*

  FailedLaunch:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.s3]
        detail-type: [Object Created]
        detail:
          bucket:
            name: [!Ref Bucket]
          object:
            key:
              - suffix: -launch-failed.json
              - suffix: -on_service-failed.json
              - suffix: -register-failed.json

  Alarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: !Sub "A launch has failed. See why with: bootstrap-agent fleet s3://${Bucket}/boot/"
      Namespace: AWS/Events
      MetricName: TriggeredRules
      Dimensions: [{Name: RuleName, Value: !Ref FailedLaunch}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      Threshold: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]

Outputs:
  Evidence:
    Description: For `evidence` in the config.
    Value: !Sub s3://${Bucket}/boot/
