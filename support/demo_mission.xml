<?xml version="1.0" encoding="UTF-8"?>
<x:SpaceSystem xmlns:x="http://www.omg.org/spec/XTCE/20180204" name="Demo">
  <x:TelemetryMetaData>
    <x:ParameterTypeSet>
      <x:IntegerParameterType name="u5"><x:IntegerDataEncoding sizeInBits="5"/></x:IntegerParameterType>
      <x:IntegerParameterType name="u8"><x:IntegerDataEncoding/></x:IntegerParameterType>
      <x:IntegerParameterType name="u11"><x:IntegerDataEncoding sizeInBits="11"/></x:IntegerParameterType>
      <x:IntegerParameterType name="u16"><x:IntegerDataEncoding sizeInBits="16"/></x:IntegerParameterType>
      <x:IntegerParameterType name="u32"><x:IntegerDataEncoding sizeInBits="32"/></x:IntegerParameterType>
      <x:AggregateParameterType name="primary">
        <x:MemberList>
          <x:Member name="flags" typeRef="u5"/>
          <x:Member name="apid" typeRef="u11"/>
          <x:Member name="sequence" typeRef="u16"/>
          <x:Member name="length" typeRef="u16"/>
        </x:MemberList>
      </x:AggregateParameterType>
      <x:EnumeratedParameterType name="mode">
        <x:IntegerDataEncoding/>
        <x:EnumerationList>
          <x:Enumeration value="0" label="SAFE"/>
          <x:Enumeration value="1" label="NOMINAL"/>
          <x:Enumeration value="2" label="FAULT"/>
        </x:EnumerationList>
        <x:DefaultAlarm>
          <x:EnumerationAlarmList>
            <x:EnumerationAlarm enumerationLabel="FAULT" alarmLevel="critical"/>
          </x:EnumerationAlarmList>
        </x:DefaultAlarm>
      </x:EnumeratedParameterType>
      <x:FloatParameterType name="f32"><x:FloatDataEncoding/></x:FloatParameterType>
      <x:ArrayParameterType name="readings" arrayTypeRef="f32">
        <x:DimensionList>
          <x:Dimension>
            <x:StartingIndex><x:FixedValue>0</x:FixedValue></x:StartingIndex>
            <x:EndingIndex>
              <x:DynamicValue>
                <x:ParameterInstanceRef parameterRef="reading_count"/>
                <x:LinearAdjustment intercept="-1"/>
              </x:DynamicValue>
            </x:EndingIndex>
          </x:Dimension>
        </x:DimensionList>
      </x:ArrayParameterType>
      <x:StringParameterType name="text">
        <x:StringDataEncoding>
          <x:Variable maxSizeInBits="256"><x:TerminationChar>00</x:TerminationChar></x:Variable>
        </x:StringDataEncoding>
      </x:StringParameterType>
    </x:ParameterTypeSet>
    <x:ParameterSet>
      <x:Parameter name="primary" parameterTypeRef="primary"/>
      <x:Parameter name="seconds" parameterTypeRef="u32"/>
      <x:Parameter name="subseconds" parameterTypeRef="u16"/>
      <x:Parameter name="mode" parameterTypeRef="mode"/>
      <x:Parameter name="reading_count" parameterTypeRef="u8"/>
      <x:Parameter name="readings" parameterTypeRef="readings"/>
      <x:Parameter name="text" parameterTypeRef="text"/>
    </x:ParameterSet>
    <x:ContainerSet>
      <x:SequenceContainer name="Telemetry" abstract="true">
        <x:EntryList>
          <x:ParameterRefEntry parameterRef="primary"/>
          <x:ParameterRefEntry parameterRef="seconds"/>
          <x:ParameterRefEntry parameterRef="subseconds"/>
        </x:EntryList>
      </x:SequenceContainer>
      <x:SequenceContainer name="Power">
        <x:EntryList>
          <x:ParameterRefEntry parameterRef="mode"/>
          <x:ParameterRefEntry parameterRef="EPS/bus_volts"/>
        </x:EntryList>
        <x:BaseContainer containerRef="Telemetry">
          <x:RestrictionCriteria><x:Comparison parameterRef="primary.apid" value="1"/></x:RestrictionCriteria>
        </x:BaseContainer>
      </x:SequenceContainer>
      <x:SequenceContainer name="Log">
        <x:EntryList>
          <x:ParameterRefEntry parameterRef="reading_count"/>
          <x:ArrayParameterRefEntry parameterRef="readings"/>
          <x:ParameterRefEntry parameterRef="text"/>
        </x:EntryList>
        <x:BaseContainer containerRef="/Demo/Telemetry">
          <x:RestrictionCriteria><x:Comparison parameterRef="primary/apid" value="2"/></x:RestrictionCriteria>
        </x:BaseContainer>
      </x:SequenceContainer>
    </x:ContainerSet>
  </x:TelemetryMetaData>
  <x:SpaceSystem name="EPS">
    <x:TelemetryMetaData>
      <x:ParameterTypeSet>
        <x:FloatParameterType name="volts">
          <x:UnitSet><x:Unit>V</x:Unit></x:UnitSet>
          <x:IntegerDataEncoding sizeInBits="16">
            <x:DefaultCalibrator>
              <x:PolynomialCalibrator><x:Term coefficient="0.01" exponent="1"/></x:PolynomialCalibrator>
            </x:DefaultCalibrator>
          </x:IntegerDataEncoding>
          <x:ValidRange minInclusive="0" maxInclusive="60"/>
          <x:DefaultAlarm>
            <x:StaticAlarmRanges>
              <x:WarningRange minInclusive="26" maxInclusive="30"/>
              <x:CriticalRange minInclusive="24" maxExclusive="32"/>
            </x:StaticAlarmRanges>
          </x:DefaultAlarm>
          <x:ContextAlarmList>
            <x:ContextAlarm>
              <x:StaticAlarmRanges><x:CriticalRange minInclusive="20"/></x:StaticAlarmRanges>
              <x:ContextMatch><x:Comparison parameterRef="../mode" value="SAFE"/></x:ContextMatch>
            </x:ContextAlarm>
          </x:ContextAlarmList>
        </x:FloatParameterType>
      </x:ParameterTypeSet>
      <x:ParameterSet>
        <x:Parameter name="bus_volts" parameterTypeRef="volts" shortDescription="Main bus"/>
      </x:ParameterSet>
    </x:TelemetryMetaData>
  </x:SpaceSystem>
</x:SpaceSystem>
